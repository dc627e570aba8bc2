"""Read clips from audio files, as 16 kHz mono."""

from collections.abc import Iterator
from functools import reduce
from math import gcd
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr

from lowres.data.decoded_copies import copy_path, read_copy, write_copy
from lowres.data.decoders import AudioError, AudioHeader, Decoder, are_usable, opened

SAMPLE_RATE = 16_000
# Extra samples to read on each side of a segment, so that it is resampled as it would be in the whole recording.
_MARGIN = SAMPLE_RATE // 10
# In a file that cannot seek, a clip that starts later than this is read from a decoded copy.
MAX_SAMPLES_SKIPPED = 30 * SAMPLE_RATE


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


def lacks_copy(clip: Clip) -> bool:
    """Whether a clip should be read from a decoded copy of its recording, which has not been made."""
    if clip.start < MAX_SAMPLES_SKIPPED or _copy_of(clip).exists():
        return False
    with opened(Path(clip.path)) as file:
        return not file.seeks


def make_copy(clip: Clip) -> bool:
    """Make the decoded copy of a clip's recording. Return False if there is no room for it."""
    with opened(Path(clip.path)) as file:
        return write_copy(_copy_of(clip), _resampled(file, clip))


def _read_part(clip: Clip) -> np.ndarray:
    path = Path(clip.path)
    is_late = clip.start >= MAX_SAMPLES_SKIPPED
    wave = read_copy(_copy_of(clip), clip.start, clip.samples) if is_late else None
    if wave is None:
        with opened(path) as file:
            if is_late and not file.seeks and make_copy(clip):
                wave = read_copy(_copy_of(clip), clip.start, clip.samples)
            wave = _decode_part(file, clip) if wave is None else wave
    if not are_usable(wave):
        raise AudioError(path, "it has samples that are not finite, or over 4e9 where 1 is full scale")
    if len(wave) < clip.samples - 1:  # one may be lost to rounding
        raise AudioError(path, "it is shorter than when it was checked")
    return np.pad(wave, (0, clip.samples - len(wave)))


def _decode_part(file: Decoder, clip: Clip) -> np.ndarray:
    rate = _rate(file.rate, clip.speed)
    # Start reading at a point where the file's samples and the 16 kHz samples are aligned.
    period = SAMPLE_RATE // gcd(rate, SAMPLE_RATE)
    first = max(0, clip.start - _MARGIN) // period * period
    stop = clip.start + clip.samples + _MARGIN
    wave = _mono(file.read(first * rate // SAMPLE_RATE, (stop - first) * rate // SAMPLE_RATE), clip.channel)
    if not len(wave):
        raise AudioError(Path(clip.path), "its samples are missing")
    if rate != SAMPLE_RATE:
        wave = soxr.resample(wave, rate, SAMPLE_RATE)
    return wave[clip.start - first :][: clip.samples]


def _copy_of(clip: Clip) -> Path:
    return copy_path(Path(clip.path), (clip.channel, clip.speed))


def _resampled(file: Decoder, clip: Clip) -> Iterator[np.ndarray]:
    """Yield the whole recording at 16 kHz, with the clip's channel and speed."""
    waves, rate = (_mono(block, clip.channel) for block in file.blocks()), _rate(file.rate, clip.speed)
    if rate == SAMPLE_RATE:
        yield from waves
        return
    stream = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    yield from map(stream.resample_chunk, waves)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _mono(frames: np.ndarray, channel: int | None) -> np.ndarray:
    if (channel or 0) >= frames.shape[1]:
        raise ValueError(f"it has no channel {channel}")
    if channel is not None:
        return np.ascontiguousarray(frames[:, channel])
    return reduce(np.add, frames.T) / np.float32(frames.shape[1])  # many times faster than `mean` along a short axis


def _rate(rate: int, speed: float) -> int:
    return max(1, round(rate * speed))
