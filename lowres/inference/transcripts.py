"""Transcribe a recording with a pretrained Whisper, for LTU-AS's input."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration

from lowres.config.settings import Settings
from lowres.config.stage import ModelSpec
from lowres.data.audio import SAMPLE_RATE
from lowres.device import cuda
from lowres.device.precision import TORCH_DTYPES
from lowres.errors import LowresError
from lowres.files.locations import absolute
from lowres.models.pretrained import quiet_transformers
from lowres.models.whisper.builder import WhisperBuilder, is_whisper
from lowres.models.whisper.decoding import Recording, Request, transcribe

# Whisper often writes this for audio with no speech, and the authors remove it.
_SIGN_OFF = re.compile(r"(thanks|thank you) for watching[.!]?", re.IGNORECASE)


def as_input(transcript: str) -> str:
    return _SIGN_OFF.sub("", transcript).strip()


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if cuda.is_gpu(device) else [], device_type=device.type):
        torch.manual_seed(0)
        yield


class Transcriber:
    def __init__(self, name: str, settings_of: Callable[[WhisperBuilder], Settings]) -> None:
        """Load the Whisper of this folder or Hub name, on the device and in the dtype that `settings_of` gives."""
        spec = ModelSpec(pretrained=str(absolute(Path(name))) if Path(name).is_dir() else name)
        try:
            with quiet_transformers():
                if not is_whisper(spec):
                    raise LowresError(f"{name} is not a Whisper")
                self._builder = builder = WhisperBuilder(spec, None)
                config, settings = builder.files.generation_config(spec, None), settings_of(builder)
                model = builder.source.model(
                    WhisperForConditionalGeneration, builder.config, TORCH_DTYPES[settings.dtype]
                )
        except LowresError as error:
            fix = 'name a whole Whisper as the `transcriber`, or give the `input`, which may be ""'
            problem = f"cannot transcribe the audio for LTU-AS's input: {error.problem}"
            raise LowresError(problem, fix=f"{error.fix}; or {fix}" if error.fix else fix) from error
        model.generation_config = config
        self._model: Any = model.to(cuda.torch_device(settings.device))
        self._last: tuple[np.ndarray, str] | None = None

    def transcribe(self, wave: np.ndarray) -> str:
        """Return the input for this audio. A manifest often asks several questions of it in a row."""
        if self._last is None or not np.array_equal(self._last[0], wave):
            self._last = wave, as_input(self._text(wave))
        return self._last[1]

    def _text(self, wave: np.ndarray) -> str:
        model = self._model
        recording, most = Recording(self._builder.mels(wave), None, None), model.config.max_target_positions
        request = Request([recording], model.generation_config, most, as_openai=True)  # as the authors transcribe
        # Seeded, so that a clip has the same transcript each time.
        with _seeded(model.device), cuda.cudnn_settings(), quiet_transformers():
            (found,) = transcribe(model, cuda.send(request, model.device), lockstep=False)
        heard = (it for it in found.segments if it.start < len(wave) / SAMPLE_RATE)  # the rest is padding
        return self._builder.files.text([token for it in heard for token in it.tokens])
