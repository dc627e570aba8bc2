"""Answer many questions in batches, in order. A long recording is answered piece by piece."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from lowres.data.audio import SAMPLE_RATE
from lowres.device import cuda
from lowres.errors import ExitCode, LowresError
from lowres.inference.questions import Question, Segment, Transcript
from lowres.scoring.normalizers import joined

T = TypeVar("T")
_SMALLER = "use fewer beams, fewer new tokens, shorter pieces or the CPU"


class Piece(NamedTuple):
    start: int  # in samples
    inputs: Any  # for the model


@dataclass
class _Waiting:
    question: Question
    pieces: list[Piece]
    error: LowresError | None = None
    decoded: list[Transcript] = field(default_factory=list)

    def result(self) -> Transcript | LowresError:
        segments = [
            Segment(round(piece.start / SAMPLE_RATE + start, 2), round(piece.start / SAMPLE_RATE + end, 2), text)
            for piece, transcript in zip(self.pieces, self.decoded, strict=True)
            for start, end, text in transcript.segments
            if text
        ]
        text = joined([it.text for it in self.decoded])
        return self.error or Transcript(text, segments, all(it.complete for it in self.decoded))


def in_batches(
    questions: Iterable[Question],
    prepare: Callable[[Question], list[Piece]],
    decode: Callable[[Sequence[Any]], list[Transcript]],
    batch_size: int,
    advance: Callable[[float], None],
) -> Iterator[tuple[Question, Transcript | LowresError]]:
    """Yield each question with its answer, or with the reason why it has none. `advance` counts finished questions."""
    waiting: deque[_Waiting] = deque()
    queue: list[tuple[_Waiting, Piece]] = []

    def work(*, drain: bool) -> Iterator[tuple[Question, Transcript | LowresError]]:
        nonlocal batch_size
        while len(queue) >= (1 if drain else batch_size):
            batch = queue[:batch_size]
            inputs = [piece.inputs for _, piece in batch]
            if (decoded := _unless_out_of_memory(decode, inputs, batch[0][0].question.where, _SMALLER)) is None:
                batch_size = len(batch) // 2
                continue
            for (owner, _), transcript in zip(batch, decoded, strict=True):
                owner.decoded.append(transcript)
                advance(1 / len(owner.pieces))
            del queue[: len(batch)]
        while waiting and len(waiting[0].decoded) == len(waiting[0].pieces):
            done = waiting.popleft()
            advance(0 if done.pieces else 1)
            yield done.question, done.result()

    for question in questions:
        try:
            waiting.append(_Waiting(question, prepare(question)))
        except LowresError as error:
            error.where = error.where or question.where
            waiting.append(_Waiting(question, [], error))
        queue += [(waiting[-1], piece) for piece in waiting[-1].pieces]
        yield from work(drain=False)
    yield from work(drain=True)


def fitting_batches(
    generate: Callable[[Sequence[Any]], list[T]], inputs: Sequence[Any], batch_size: int
) -> Iterator[T]:
    """Yield the result for each input. The batch size is halved if memory runs out."""
    while batch := inputs[:batch_size]:
        if (results := _unless_out_of_memory(generate, batch, None, "use a lower `max_seconds`, or the CPU")) is None:
            batch_size = len(batch) // 2
            continue
        yield from results
        inputs = inputs[len(batch) :]


def _unless_out_of_memory(
    decode: Callable[[Sequence[Any]], list[T]], batch: Sequence[Any], where: str | None, fix: str
) -> list[T] | None:
    try:
        return decode(batch)
    except RuntimeError as error:
        if not cuda.is_out_of_memory(error):
            raise
        if len(batch) == 1:
            raise LowresError("out of memory", where=where, fix=fix, exit_code=ExitCode.WRONG_MACHINE) from error
    gc.collect()  # the failed pass's tensors are held by its traceback's cycles
    return None
