"""A trained Whisper, which transcribes or translates a recording of any length."""

import copy
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE
from lowres.device.cuda import send
from lowres.errors import LowresError, suggest
from lowres.inference.batching import Piece
from lowres.inference.model import TrainedModel, waves_of
from lowres.inference.questions import Decoding, Question, Segment, Transcript
from lowres.models.whisper.builder import WhisperBuilder
from lowres.models.whisper.decoding import Recording, Request
from lowres.models.whisper.vocabulary import UnknownLanguageError
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel


class _Inputs(NamedTuple):
    wave: np.ndarray
    language: str | None
    task: str | None
    prompt: tuple[int, ...]


class TrainedWhisper(TrainedModel):
    def __init__(
        self, builder: WhisperBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        super().__init__(builder, record, weights, settings)
        self._builder, self._files = builder, builder.files
        self._config = builder.files.generation_config(record.model, record.labels)

    def _require_usable(self, decoding: Decoding) -> None:
        self._names(decoding.language, decoding.task)

    def _prepare(self, question: Question, decoding: Decoding, note: Callable[[str], None]) -> list[Piece]:
        row = question.row
        if len(question.audio) != 1:
            raise LowresError("Whisper takes one clip in a row")
        names = self._names(row.language or decoding.language, row.task.lower() if row.task else decoding.task)
        (wave,), prompt = waves_of(question), self._prompt_ids(row.exchanges[0].asked[-1])
        # A Whisper that was trained on times finds its own way through a long recording.
        is_whole = self._record.model.timestamps and not decoding.max_seconds
        window = None if decoding.max_seconds else self._builder.encoder.max_samples
        pieces = [(0, len(wave))] if is_whole else self._cut(wave, decoding, window)
        return [Piece(start, _Inputs(wave[start:end], *names, prompt)) for start, end in pieces]

    def _decode(self, inputs: Sequence[_Inputs], decoding: Decoding) -> list[Transcript]:
        config, limit = copy.copy(self._config), decoding.max_new_tokens or self._record.max_tokens
        config.num_beams = decoding.num_beams
        config.return_timestamps |= decoding.timestamps  # type: ignore[attr-defined]
        found = []
        for prompt, group in groupby(inputs, attrgetter("prompt")):  # one call takes one prompt
            members = list(group)
            recordings = [Recording(self._builder.mels(it.wave), it.language, it.task) for it in members]
            request = Request(recordings, config, limit, torch.tensor(prompt) if prompt else None)
            for it, decoded in zip(members, self._model(send(request, self._device)), strict=True):
                seconds, text = len(it.wave) / SAMPLE_RATE, self._files.text
                timed = (
                    decoded.segments if getattr(config, "return_timestamps", False) else [(0, seconds, decoded.tokens)]
                )
                # The padding of the last window may be given times too.
                segments = [Segment(min(start, seconds), min(end, seconds), text(ids)) for start, end, ids in timed]
                found.append(Transcript(text(decoded.tokens), segments, decoded.complete))
        return found

    def _names(self, language: str | None, task: str | None) -> tuple[str | None, str | None]:
        vocabulary = self._files.vocabulary
        if task and task not in (tasks := list(vocabulary.tasks) or ["transcribe"]):
            raise LowresError(f"this Whisper has no task `{task}`", fix=suggest(task, tasks))
        try:
            code = language and vocabulary.language_code(language, self._record.model.language_tokens)
        except UnknownLanguageError as error:
            fix = "give a code such as `de`, or leave it out, for the trained language or to detect one of several"
            raise LowresError(error.problem, fix=fix) from error
        return (code or None, task) if vocabulary.languages else (None, None)

    def _prompt_ids(self, prompt: str) -> tuple[int, ...]:
        """Tokenize a prompt as the text that came before the recording."""
        if not prompt.strip():
            return ()
        vocabulary = self._files.vocabulary
        ids = self._files.tokenizer(f" {prompt.strip()}", add_special_tokens=False, split_special_tokens=True).input_ids
        if len(ids) > (most := vocabulary.max_labels // 2 - 1):
            raise LowresError(f"the prompt has {len(ids)} tokens, and Whisper takes {most}", fix="shorten it")
        return vocabulary.previous, *ids
