"""A trained audio-LLM, which answers a prompt about a clip."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE
from lowres.data.rows import BadRowError
from lowres.device import cuda
from lowres.errors import LowresError
from lowres.inference.batching import Piece
from lowres.inference.model import TrainedModel, waves_of
from lowres.inference.questions import Decoding, Question, Segment, Transcript, no_prompt_error
from lowres.inference.streaming import fit_together
from lowres.inference.transcripts import Transcriber
from lowres.models.batches import Questions
from lowres.models.builders import Builder
from lowres.models.model_builder import ModelBuilder
from lowres.models.whisper.builder import WhisperBuilder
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
        self._gpu = cuda.visible_gpus()[0] if settings.device == "cuda" else None  # with its free memory before loading
        super().__init__(builder, record, weights, settings)
        self._builder = builder
        self._transcribers: dict[str, Transcriber] = {}

    def answers(
        self,
        questions: Iterable[Question],
        decoding: Decoding,
        note: Callable[[str], None],
        advance: Callable[[float], None] = lambda _: None,
    ) -> Iterator[tuple[Question, Transcript | LowresError]]:
        def with_transcriber(question: Question) -> Question:
            """Load Whisper when it is first needed. If that fails, it is not this question's fault."""
            if (name := decoding.transcriber_of(question, self._record)) and name not in self._transcribers:
                self._transcribers.clear()  # there is room for one
                self._transcribers[name] = Transcriber(name, partial(self._transcriber_settings, note))
            return question

        return super().answers(map(with_transcriber, questions), decoding, note, advance)

    def _transcriber_settings(self, note: Callable[[str], None], whisper: WhisperBuilder) -> Settings:
        settings = self._settings.reset("quantization", "layer_streaming")
        models: list[tuple[Builder, Settings]] = [(self._builder, self._settings), (whisper, settings)]
        if not self._gpu or fit_together(
            models, max(self._record.max_tokens, whisper.config.max_target_positions), self._gpu
        ):
            return settings
        note("Whisper does not fit on the GPU beside the model, so it transcribes on the CPU, which is slow")
        return Settings(device="cpu")

    def _prompt_or_default(self, prompt: str | None) -> str:
        if self._builder.spec.language:
            return prompt or ""
        if (prompt := self._record.prompt if prompt is None else prompt) is None:
            raise no_prompt_error('give a prompt, or "" for none')
        return prompt

    def _require_usable(self, decoding: Decoding) -> None:
        if decoding.task or (decoding.language and not self._builder.spec.language):
            problem = "`language` and `task` are only for Whisper, and `language` for Voxtral's transcription mode"
            raise LowresError(problem, fix="leave them out")

    def _prepare(self, question: Question, decoding: Decoding, note: Callable[[str], None]) -> list[Piece]:
        asked = partial(self._asked, question, decoding)
        waves, window = waves_of(question), self._builder.encoder.max_samples
        # LTU answers about the start of a long clip by design.
        is_ltu = self._builder.spec.architecture and not (decoding.max_seconds or decoding.subtitles)
        if len(waves) == 1 and not is_ltu:
            pieces = [(start, [waves[0][start:end]]) for start, end in self._cut(waves[0], decoding, window)]
            return [Piece(start, self._inputs(piece, asked(piece), decoding)) for start, piece in pieces]
        if window and (longest := max(map(len, waves), default=0)) > window:
            lasts = f"the clip lasts {longest / SAMPLE_RATE:.2f} s"
            problem = f"{lasts}, and this encoder takes at most {window / SAMPLE_RATE:g} s"
            if not is_ltu:
                raise LowresError(problem, fix="shorten it; only a row with one clip is cut at its pauses")
            note(str(LowresError(f"{problem}, so it is cut", where=question.where)))
        return [Piece(0, self._inputs([wave[:window] for wave in waves], asked(waves), decoding))]

    def _asked(self, question: Question, decoding: Decoding, waves: list[np.ndarray]) -> list[int]:
        """Return the row's token ids up to its last response. A transcript is of the whole of `waves`."""
        spoken = decoding.input if question.input is None else question.input
        if (name := decoding.transcriber_of(question, self._record)) and len(waves) == 1:
            spoken = self._transcribers[name].transcribe(waves[0])
        row = question.row
        if self._builder.spec.language and any(row.exchanges[-1].asked):
            raise LowresError("this model was trained in transcription mode, which takes no prompt", fix="leave it out")
        try:
            row = row._replace(input=spoken or row.input, language=row.language or decoding.language)
            pieces, asked = self._builder.chat.tokenize(row)
        except BadRowError as error:
            raise LowresError(str(error)) from error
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
