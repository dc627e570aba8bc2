"""What every kind of trained model shares: its settings on this machine, loading its weights, and reading audio."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowres.config.settings import Dtype, Settings
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.device import cuda
from lowres.device.precision import autocast
from lowres.engines.streaming import move_to_device
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.inference.streaming import streaming_to_fit
from lowres.models.builders import Builder
from lowres.models.lora import by_stored_name
from lowres.models.whisper.builder import WhisperBuilder
from lowres.run.folder import ModelRecord
from lowres.run.lineage import require_match
from lowres.run.saved_model import SavedModel
from lowres.tasks.audio_llm.generation import Answer

Audio = str | PathLike[str] | np.ndarray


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


class TrainedModel(ABC):
    """A model that answers for one recording at a time. `lowres.load` returns one."""

    def __init__(self, builder: Builder, record: ModelRecord, weights: SavedModel | None, settings: Settings) -> None:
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

    def generate(
        self, audio: Audio, prompt: str | None = None, *, max_new_tokens: int | None = None, **options: Any
    ) -> str:
        """Generate an answer, by greedy decoding, for an audio file or for mono samples at 16 kHz.

        Whisper's `options` are `language` and `task`.
        """
        answer = self.answer(audio, prompt, max_new_tokens, **options)
        warn_if_cut(answer.complete)
        return answer.text

    @abstractmethod
    def answer(self, audio: Audio, prompt: str | None, max_new_tokens: int | None) -> Answer: ...

    @contextmanager
    def _precision(self) -> Iterator[None]:
        with cuda.cudnn_settings(), autocast(self._device, self._settings.dtype):
            yield


def warn_if_cut(complete: bool) -> None:
    if not complete:
        warnings.warn("the answer was cut at the token limit; see `max_new_tokens`", stacklevel=3)


def place_of(audio: Audio) -> str | None:
    return None if isinstance(audio, np.ndarray) else shown(Path(audio))


def read_audio(audio: Audio, builder: Builder) -> np.ndarray:
    if isinstance(audio, np.ndarray) and (audio.ndim != 1 or audio.dtype.kind != "f" or not len(audio)):
        raise LowresError(f"these samples are {audio.shape} of {audio.dtype}", fix="give mono floats at 16 kHz")
    wave = audio.astype(np.float32) if isinstance(audio, np.ndarray) else read_clip(whole(Path(audio)))
    check_clip_length(len(wave), builder, place_of(audio), warnings.warn)
    return wave


def check_clip_length(samples: int, builder: Builder, where: str | None, note: Callable[[str], None]) -> None:
    """Raise if the clip is too long for the model, or give a note if the model takes it at a cost."""
    if not (limit := builder.encoder.max_samples) or samples <= limit:
        return
    problem = f"the clip lasts {samples / SAMPLE_RATE:.2f} s, and this encoder takes at most {limit / SAMPLE_RATE:g} s"
    if isinstance(builder, WhisperBuilder):
        if not builder.spec.timestamps:
            how = "so it is decoded by time tokens, which were not trained (`model.timestamps`); speech may be skipped"
            note(str(LowresError(f"{problem}, {how}", where=where)))
    elif builder.spec.architecture:  # LTU cuts a long clip by design
        note(str(LowresError(f"{problem}, so it is cut", where=where)))
    else:
        raise LowresError(problem, where=where, fix="split it into shorter clips")
