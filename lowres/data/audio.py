"""Read clips from audio files, as 16 kHz mono."""

from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr

from lowres.data.decoders import AudioError, AudioHeader, are_usable, opened

SAMPLE_RATE = 16_000
# Extra samples to read on each side of a segment, so that it is resampled as it would be in the whole recording.
_MARGIN = SAMPLE_RATE // 10


class Clip(NamedTuple):
    """A part of an audio file. `samples` and `start` count samples at 16 kHz, after `speed` is applied."""

    path: str
    samples: int
    start: int = 0
    channel: int | None = None  # None mixes all channels down to mono
    speed: float = 1.0
    # The file's checksum when it was checked, and the `stamp_id` that it had then. Both are 0 if it was not.
    content: int = 0
    stamp: int = 0
    # The part is played this many times as fast, for `data.augment.speed`. That changes `samples`, but not `start`.
    perturbation: float = 1.0

    @property
    def within_file(self) -> list[float | None]:
        """The start, channel and speeds, which identify the clip within its file. Empty if all are the defaults."""
        if self.perturbation != 1:
            return [*self[2:5], self.perturbation]
        return list(self[2:5]) if self[2:5] != (0, None, 1.0) else []


def read_header(path: Path) -> AudioHeader:
    with opened(path) as file:
        header = file.header()
    if header.frames <= 0:
        raise AudioError(path, "it holds no samples")
    return header


def count_samples(header: AudioHeader, speed: float = 1.0) -> int:
    return max(1, round(header.frames * SAMPLE_RATE / _rate(header.rate, speed)))


def whole(path: Path) -> Clip:
    """Return the clip that covers a whole file."""
    return Clip(str(path), count_samples(read_header(path)))


def read_clip(clip: Clip) -> np.ndarray:
    if clip.perturbation == 1:
        return _read_part(clip)
    wave = _read_part(clip._replace(samples=max(1, int(clip.samples * clip.perturbation))))
    wave = soxr.resample(wave, SAMPLE_RATE * clip.perturbation, SAMPLE_RATE)[: clip.samples]
    return np.pad(wave, (0, clip.samples - len(wave)))


def _read_part(clip: Clip) -> np.ndarray:
    path = Path(clip.path)
    with opened(path) as file:
        rate = _rate(file.rate, clip.speed)
        # Start reading at a point where the file's samples and the 16 kHz samples are aligned.
        period = SAMPLE_RATE // gcd(rate, SAMPLE_RATE)
        first = max(0, clip.start - _MARGIN) // period * period
        stop = clip.start + clip.samples + _MARGIN
        frames = file.read(first * rate // SAMPLE_RATE, (stop - first) * rate // SAMPLE_RATE)
    if (clip.channel or 0) >= frames.shape[1]:
        raise AudioError(path, f"it has no channel {clip.channel}")
    wave = frames.mean(axis=1) if clip.channel is None else np.ascontiguousarray(frames[:, clip.channel])
    if not len(wave):
        raise AudioError(path, "its samples are missing")
    if not are_usable(wave):
        raise AudioError(path, "it has samples that are not finite, or over 4e9 where 1 is full scale")
    if rate != SAMPLE_RATE:
        wave = soxr.resample(wave, rate, SAMPLE_RATE)
    wave = wave[clip.start - first :][: clip.samples]
    if len(wave) < clip.samples - 1:  # one may be lost to rounding
        raise AudioError(path, "it is shorter than when it was checked")
    return np.pad(wave, (0, clip.samples - len(wave)))


def _rate(rate: int, speed: float) -> int:
    return max(1, round(rate * speed))
