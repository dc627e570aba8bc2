"""A trained codec LM, which speaks a text."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowres.config.sampling import Sampling
from lowres.config.settings import Settings
from lowres.data.audio import SAMPLE_RATE
from lowres.data.rows import BadRowError
from lowres.device.cuda import send
from lowres.errors import LowresError, suggest
from lowres.inference.batching import fitting_batches
from lowres.inference.model import USUAL_SECONDS, LoadedModel
from lowres.inference.questions import DEFAULT_BATCH_SIZE
from lowres.inference.speakers import chosen_speaker, require_texts
from lowres.models.codec_lm import CodecLmBuilder
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel
from lowres.tasks.codec_lm.speaking import Spoken, Voice
from lowres.tasks.codec_lm.tokenization import PromptRules, prompt_ids


class Sound(NamedTuple):
    samples: np.ndarray  # mono floats
    sample_rate: int


class TrainedCodecLm(LoadedModel):
    def __init__(
        self, builder: CodecLmBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        super().__init__(builder, record, weights, settings)
        self._rules, self._voice = PromptRules.of(builder), Voice(builder)
        self._backend = self._rules.backend()
        self.speakers = [name for name in record.speakers if name]

    def speak(self, text: str | Sequence[str], *, speaker: str | None = None, **options: Any) -> Any:
        """Return the sound for a text: its `samples` and their `sample_rate`. Given a list, return a list.

        The `options` are `seed`, `temperature`, `top_k` and `max_seconds`.
        """
        for name in options.keys() - set(Sampling._fields):
            raise LowresError(f"`speak` has no option `{name}`", fix=suggest(name, Sampling._fields))
        texts = list(text) if isinstance(text, list | tuple) else [text]
        speaker = chosen_speaker(self._record, speaker, warnings.warn)
        sounds = list(self.sounds(texts, speaker, Sampling(**options), warnings.warn))
        return sounds if isinstance(text, list | tuple) else sounds[0]

    def sounds(
        self, texts: Sequence[Any], speaker: str, sampling: Sampling, note: Callable[[str], None]
    ) -> Iterator[Sound]:
        sampling.require_valid()
        require_texts(texts)
        prompts = [self._prompt(number, text, speaker, note) for number, text in enumerate(texts)]
        seconds = sampling.max_seconds or self._record.learnt.get("data.max_seconds", USUAL_SECONDS)

        def generate(batch: Sequence[list[int]]) -> list[Spoken]:
            questions = self._voice.questions(batch, [round(seconds * SAMPLE_RATE)] * len(batch), self._settings)
            with self._running():
                return self._voice.speak(self._model, send(questions, self._device), batch, sampling)

        for number, (codes, complete) in enumerate(fitting_batches(generate, prompts, DEFAULT_BATCH_SIZE)):
            sound = Sound(self._voice.decode(codes), self._rules.vocabulary.sample_rate)
            if not complete:
                lasts = len(sound.samples) / sound.sample_rate
                limit = "raise `max_seconds`" if lasts >= seconds - 0.01 else "the LLM has no more positions"
                note(f"the sound for text {number} was cut at {lasts:.2f} s, before the model ended it; {limit}")
            yield sound

    def _prompt(self, number: int, text: str, speaker: str, note: Callable[[str], None]) -> list[int]:
        vocabulary, positions, where = self._rules.vocabulary, self._rules.positions, f"text {number}"
        try:
            prompt = prompt_ids(vocabulary, self._backend, text, speaker)
        except BadRowError as error:
            raise LowresError(str(error), where=where) from error
        if positions and len(prompt) + vocabulary.codebooks >= positions:
            problem = f"its {len(prompt):,} tokens leave no room for audio in the LLM's {positions:,} positions"
            raise LowresError(problem, where=where, fix="split it into sentences")
        if len(prompt) > self._record.max_tokens:
            note(f"{where} has {len(prompt):,} tokens, and none in training had over {self._record.max_tokens:,}")
        return prompt

    def generate(self, *_: Any, **__: Any) -> Any:
        raise LowresError("this model makes audio, and does not listen", fix="call `speak(text)`")
