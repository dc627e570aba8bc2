"""What every kind of trained model shares: its settings on this machine, loading its weights, and its methods."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from lowres.config.settings import Dtype, Settings
from lowres.data.audio import SAMPLE_RATE, read_clip
from lowres.data.pauses import cut_at_pauses
from lowres.device import cuda
from lowres.device.precision import autocast
from lowres.engines.streaming import move_to_device
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.inference.batching import Piece, in_batches
from lowres.inference.questions import Audio, Decoding, Question, Transcript, is_list, question_of
from lowres.inference.streaming import streaming_to_fit
from lowres.models.builders import AnyBuilder
from lowres.models.lora import by_stored_name
from lowres.models.pretrained import quiet_transformers
from lowres.run.folder import ModelRecord
from lowres.run.lineage import require_match
from lowres.run.saved_model import SavedModel
from lowres.tasks.audio_llm.generation import Answer

Prompts = str | Sequence[str] | None
# An encoder without a window takes a recording whole up to this length, or the stage's limit if that is higher.
USUAL_SECONDS = 30
_SUBTITLE_SECONDS = 10


def settings_for(record: ModelRecord, note: Callable[[str], None], *, cpu: bool) -> Settings:
    gpus = [] if cpu else cuda.visible_gpus()
    if not cpu and (mismatch := cuda.unusable_gpu()):
        note(mismatch.warning)
    dtype: Dtype = record.dtype if gpus else "fp32"
    if dtype == "bf16" and not gpus[0].has_bf16:
        dtype = "fp16"
    if dtype != record.dtype:
        note(f"trained in {record.dtype}, answering in {dtype} on the {gpus[0].name if gpus else 'CPU'}")
    # The weights were trained with the quantized model, so it stays quantized.
    settings = Settings(device="cuda" if gpus else "cpu", dtype=dtype, quantization=record.quantization)
    return streaming_to_fit(record, settings, gpus[0] if gpus else None, note)


class LoadedModel:
    """A built-in model with its trained weights, on its device. `lowres.load` returns one."""

    def __init__(
        self, builder: AnyBuilder, record: ModelRecord, weights: SavedModel | None, settings: Settings
    ) -> None:
        """Build the model and load `weights`. If that is None, the model stays untrained."""
        self._record, self._settings = record, settings
        self._device = cuda.torch_device(settings.device)
        with torch.random.fork_rng(devices=[]):
            self._model = builder.build(settings, (), record.learnt.get("seed", 0), self._device)
        if weights:
            parameters = by_stored_name(self._model)
            require_match(weights.shapes, parameters, shown(weights.path))
            with torch.no_grad():
                for name, values in weights.tensors():
                    parameters[name].copy_(torch.from_numpy(values))
        if streamer := move_to_device(self._model.eval(), self._device, settings.layer_streaming):
            streamer.set_overlap(False)  # a token takes far less time than its copies, so overlap would gain nothing

    @contextmanager
    def _running(self) -> Iterator[None]:
        # transformers warns that `max_new_tokens` wins over `max_length`.
        with cuda.cudnn_settings(), autocast(self._device, self._settings.dtype), quiet_transformers():
            yield


class TrainedModel(LoadedModel, ABC):
    """A model that answers for recordings of any length."""

    def speak(self, *_: Any, **__: Any) -> Any:
        raise LowresError("this model has no `model.codec`, so it does not speak", fix="call `generate(audio)`")

    def generate(
        self,
        audio: Audio | Sequence[Audio],
        prompt: Prompts = None,
        *,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """Return the answer for an audio file or for mono samples at 16 kHz. Given a list, return a list.

        `prompt` may be a list too, with one for each clip. The `options` are `num_beams`, `batch_size` and
        `max_seconds`; for Whisper `language` and `task`; and for LTU-AS `input` and `transcriber`.
        """
        found = self._ask(audio, prompt, Decoding.of(options | {"max_new_tokens": max_new_tokens}))
        return [it.text for it in found] if is_list(audio) else found[0].text

    def segments(
        self,
        audio: Audio | Sequence[Audio],
        prompt: Prompts = None,
        *,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> Any:
        """Like `generate`, but an answer is a list of segments: a `start` and an `end` in seconds, and `text`."""
        found = self._ask(audio, prompt, Decoding.of(options | {"max_new_tokens": max_new_tokens}, timestamps=True))
        return [it.segments for it in found] if is_list(audio) else found[0].segments

    def answer(self, audio: Audio, prompt: str | None, max_new_tokens: int | None) -> Answer:
        """Like `generate` for one clip, but the result says whether it is complete, and there is no warning."""
        (found,) = self._ask(audio, prompt, Decoding(max_new_tokens=max_new_tokens), warns=False)
        return Answer(found.text, found.complete)

    def answers(
        self,
        questions: Iterable[Question],
        decoding: Decoding,
        note: Callable[[str], None],
        advance: Callable[[float], None] = lambda _: None,
    ) -> Iterator[tuple[Question, Transcript | LowresError]]:
        """Yield each question with its answer, or with the reason why it has none."""

        def decode(inputs: Sequence[Any]) -> list[Transcript]:
            with self._running():
                return self._decode(inputs, decoding)

        decoding.require_valid()
        decoding.require_suitable(self._record)
        self._require_usable(decoding)
        prepare = partial(self._prepare, decoding=decoding, note=note)
        return in_batches(questions, prepare, decode, decoding.batch_size, advance)

    def _ask(self, audio: Any, prompt: Prompts, decoding: Decoding, *, warns: bool = True) -> list[Transcript]:
        clips = list(audio) if is_list(audio) else [audio]
        prompts = [prompt] * len(clips) if isinstance(prompt, str | None) else list(prompt)
        if len(prompts) != len(clips):
            problem = f"there are {counted(len(prompts), 'prompt')} for {counted(len(clips), 'clip')}"
            raise LowresError(problem, fix="give one prompt, or one for each clip")
        questions = [
            question_of(clip, self._prompt_or_default(text)) for clip, text in zip(clips, prompts, strict=True)
        ]
        found = []
        for _, result in self.answers(questions, decoding, warnings.warn):
            if isinstance(result, LowresError):
                raise result
            found.append(result)
        if warns and (cut := sum(not it.complete for it in found)):
            which = "the answer was" if len(found) == 1 else f"{cut:,} of the answers were"
            warnings.warn(f"{which} cut at the token limit; see `max_new_tokens`", stacklevel=3)
        return found

    def _cut(self, wave: np.ndarray, decoding: Decoding, window: int | None) -> list[tuple[int, int]]:
        """Cut a recording that is longer than the `window` into pieces of the length that the stage allowed."""
        seconds = decoding.max_seconds or self._record.learnt.get("data.max_seconds", USUAL_SECONDS)
        if decoding.subtitles and not decoding.max_seconds:
            seconds = min(seconds, _SUBTITLE_SECONDS)
        elif not decoding.max_seconds and len(wave) <= (window or max(seconds, USUAL_SECONDS) * SAMPLE_RATE):
            return [(0, len(wave))]
        return cut_at_pauses(wave, min(round(seconds * SAMPLE_RATE), window or len(wave)))

    def _prompt_or_default(self, prompt: str | None) -> str | None:
        return prompt

    @abstractmethod
    def _require_usable(self, decoding: Decoding) -> None: ...

    @abstractmethod
    def _prepare(self, question: Question, decoding: Decoding, note: Callable[[str], None]) -> list[Piece]:
        """Read a question's audio, and check it. Raises LowresError if it cannot be answered."""

    @abstractmethod
    def _decode(self, inputs: Sequence[Any], decoding: Decoding) -> list[Transcript]: ...


def waves_of(question: Question) -> list[np.ndarray]:
    return [it if isinstance(it, np.ndarray) else read_clip(it) for it in question.audio]
