"""A trained audio-LLM, which answers a prompt about a clip."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE
from lowres.data.rows import BadRowError, Row
from lowres.errors import LowresError
from lowres.inference.batching import Piece
from lowres.inference.model import TrainedModel, waves_of
from lowres.inference.questions import Decoding, Question, Segment, Transcript, no_prompt_error
from lowres.models.batches import Questions
from lowres.models.model_builder import ModelBuilder
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel
from lowres.tasks.audio_llm.generation import answers


class _Inputs(NamedTuple):
    waves: list[np.ndarray]
    ids: list[int]
    length: int  # with the audio's tokens
    limit: int  # of new tokens


class TrainedAudioLlm(TrainedModel):
    def __init__(
        self, builder: ModelBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        super().__init__(builder, record, weights, settings)
        self._builder = builder

    def _prompt_or_default(self, prompt: str | None) -> str:
        if (prompt := self._record.prompt if prompt is None else prompt) is None:
            raise no_prompt_error('give a prompt, or "" for none')
        return prompt

    def _require_usable(self, decoding: Decoding) -> None:
        if decoding.language or decoding.task:
            raise LowresError("`language` and `task` are only for Whisper", fix="leave them out")

    def _prepare(self, question: Question, decoding: Decoding, note: Callable[[str], None]) -> list[Piece]:
        try:
            ids = self._asked(question.row)
        except BadRowError as error:
            raise LowresError(str(error)) from error
        waves, window = waves_of(question), self._builder.encoder.max_samples
        # LTU answers about the start of a long clip by design.
        is_ltu = self._builder.spec.architecture and not (decoding.max_seconds or decoding.subtitles)
        if len(waves) == 1 and not is_ltu:
            pieces = self._cut(waves[0], decoding, window)
            return [Piece(start, self._inputs([waves[0][start:end]], ids, decoding)) for start, end in pieces]
        if window and (longest := max(map(len, waves), default=0)) > window:
            lasts = f"the clip lasts {longest / SAMPLE_RATE:.2f} s"
            problem = f"{lasts}, and this encoder takes at most {window / SAMPLE_RATE:g} s"
            if not is_ltu:
                raise LowresError(problem, fix="shorten it; only a row with one clip is cut at its pauses")
            note(str(LowresError(f"{problem}, so it is cut", where=question.where)))
        return [Piece(0, self._inputs([wave[:window] for wave in waves], ids, decoding))]

    def _asked(self, row: Row) -> list[int]:
        """Return the row's token ids up to its last response."""
        pieces, asked = self._builder.chat.tokenize(row)
        return [token for piece in (pieces[:-1] if asked is None else pieces) for token in piece][:asked]

    def _inputs(self, waves: list[np.ndarray], ids: list[int], decoding: Decoding) -> _Inputs:
        length = len(ids) + sum(self._builder.audio_tokens(len(wave)) - 1 for wave in waves)
        if length >= (positions := self._builder.llm.max_positions or 2**31):
            raise LowresError(f"the clip and the prompt fill all {positions} positions of the LLM", fix="shorten them")
        return _Inputs(waves, ids, length, min(decoding.max_new_tokens or self._record.max_tokens, positions - length))

    def _decode(self, inputs: Sequence[_Inputs], decoding: Decoding) -> list[Transcript]:
        # A row that is near the LLM's last position cannot go on for as long as the others.
        by_limit = defaultdict(list)
        for at, it in enumerate(inputs):
            by_limit[it.limit].append(at)
        found: dict[int, Transcript] = {}
        for members in by_limit.values():
            found |= zip(members, self._generate([inputs[at] for at in members], decoding.num_beams), strict=True)
        return [found[at] for at in range(len(inputs))]

    def _generate(self, inputs: list[_Inputs], beams: int) -> list[Transcript]:
        builder, chat = self._builder, self._builder.chat
        waves = [wave for it in inputs for wave in it.waves]
        clips = builder.clips_from_waves(waves) if waves else builder.dummy_clips(1, 0, self._settings)
        spans = pairwise(accumulate((len(it.waves) for it in inputs), initial=0))
        rows = [(range(*span), [it.ids]) for span, it in zip(spans, inputs, strict=True)]
        batch = builder.batch(clips, 0, rows, self._settings).to(self._device)
        questions = Questions(batch, [it.length for it in inputs], [it.limit for it in inputs], chat.stop_ids, beams)
        return [
            Transcript(text, [Segment(0, sum(map(len, it.waves)) / SAMPLE_RATE, text)], complete)
            for it, (text, complete) in zip(inputs, answers(self._model, questions, chat), strict=True)
        ]
