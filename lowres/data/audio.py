"""Audio files as 16 kHz mono."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from lowres.config.locations import shown
from lowres.errors import LowresError

SAMPLE_RATE = 16_000


def count_samples(path: Path) -> int:
    """The length at 16 kHz, from the header."""
    with _opened(path) as file:
        return max(1, round(file.frames * SAMPLE_RATE / file.samplerate))


def read_audio(path: Path, max_samples: int | None = None) -> np.ndarray:
    with _opened(path) as file:
        rate = file.samplerate
        # The extra second lets the resampler see past the cut.
        frames = -1 if max_samples is None else max_samples * rate // SAMPLE_RATE + rate
        wave = file.read(frames, dtype="float32", always_2d=True).mean(axis=1)
    if not len(wave) or not np.isfinite(wave).all():
        raise _unusable(path, "its samples are missing or not finite")
    if rate != SAMPLE_RATE:
        wave = soxr.resample(wave, rate, SAMPLE_RATE)
    return wave[:max_samples]


@contextmanager
def _opened(path: Path) -> Iterator[soundfile.SoundFile]:
    try:
        if not path.is_file():
            raise LowresError("no such audio file", where=shown(path), fix="check the path")
        with soundfile.SoundFile(path) as file:
            if file.frames <= 0:
                raise _unusable(path, "it holds no samples")
            yield file
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: a headerless .raw file
        raise _unusable(path, getattr(error, "error_string", str(error)).rstrip(".")) from error


def _unusable(path: Path, reason: str) -> LowresError:
    return LowresError(f"cannot read the audio ({reason})", where=shown(path), fix="save it as WAV, FLAC, MP3 or Ogg")
