"""A trained Whisper, which transcribes or translates a recording of any length."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE
from lowres.device.cuda import send
from lowres.errors import LowresError, suggest
from lowres.inference.model import Audio, TrainedModel, read_audio, warn_if_cut
from lowres.models.pretrained import quiet_transformers
from lowres.models.whisper.builder import WhisperBuilder
from lowres.models.whisper.decoding import Recording, Request
from lowres.models.whisper.vocabulary import UnknownLanguageError
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel
from lowres.tasks.audio_llm.generation import Answer


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


class Transcript(NamedTuple):
    text: str
    segments: list[Segment]
    complete: bool  # False if the token limit cut it


class TrainedWhisper(TrainedModel):
    def __init__(
        self, builder: WhisperBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        super().__init__(builder, record, weights, settings)
        self._builder, self._files = builder, builder.files
        self._config = builder.files.generation_config(record.model, record.labels)

    def answer(
        self,
        audio: Audio,
        prompt: str | None,
        max_new_tokens: int | None,
        language: str | None = None,
        task: str | None = None,
    ) -> Answer:
        transcript = self.transcript(audio, prompt, max_new_tokens, language, task, timestamps=False)
        return Answer(transcript.text, transcript.complete)

    def segments(
        self,
        audio: Audio,
        prompt: str | None = None,
        *,
        max_new_tokens: int | None = None,
        language: str | None = None,
        task: str | None = None,
    ) -> list[Segment]:
        """Return the transcript as segments, each with its `start` and `end` in seconds and its `text`."""
        transcript = self.transcript(audio, prompt, max_new_tokens, language, task, timestamps=True)
        warn_if_cut(transcript.complete)
        return transcript.segments

    def transcript(
        self,
        audio: Audio,
        prompt: str | None,
        max_new_tokens: int | None,
        language: str | None,
        task: str | None,
        *,
        timestamps: bool,
    ) -> Transcript:
        """Decode a recording. Times are also predicted without `timestamps`, if it is long or they were trained."""
        names, wave, config = self._names(language, task), read_audio(audio, self._builder), copy.copy(self._config)
        config.return_timestamps |= timestamps  # type: ignore[attr-defined]
        recording = Recording(self._builder.mels(wave), *names)
        request = Request([recording], config, max_new_tokens or self._record.max_tokens, self._prompt_ids(prompt))
        with self._precision(), quiet_transformers():  # it warns that `max_new_tokens` wins over `max_length`
            (decoded,) = self._model(send(request, self._device))
        seconds, text = len(wave) / SAMPLE_RATE, self._files.text
        # The padding of the last window may be given times too.
        segments = [
            Segment(round(min(start, seconds), 2), round(min(end, seconds), 2), text(tokens))
            for start, end, tokens in decoded.segments
        ]
        return Transcript(text(decoded.tokens), [it for it in segments if it.text], decoded.complete)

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

    def _prompt_ids(self, prompt: str | None) -> Tensor | None:
        """Tokenize a prompt as the text that came before the recording."""
        if not (prompt and prompt.strip()):
            return None
        vocabulary = self._files.vocabulary
        ids = self._files.tokenizer(f" {prompt.strip()}", add_special_tokens=False, split_special_tokens=True).input_ids
        if len(ids) > (most := vocabulary.max_labels // 2 - 1):
            raise LowresError(f"the prompt has {len(ids)} tokens, and Whisper takes {most}", fix="shorten it")
        return torch.tensor([vocabulary.previous, *ids])
