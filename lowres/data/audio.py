"""Read clips from audio files, as mono. Their lengths are counted at 16 kHz, at whatever rate they are read."""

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


def samples_at(samples: int, rate: int) -> int:
    """Convert a count of samples at 16 kHz to one at `rate`."""
    return -(-samples * rate // SAMPLE_RATE)


def read_clip(clip: Clip, rate: int = SAMPLE_RATE) -> np.ndarray:
    """Read a clip. It is resampled from the file's own rate, so a `rate` above 16 kHz keeps its high frequencies."""
    if clip.perturbation == 1:
        return _read_part(clip, rate)
    wave = _read_part(clip._replace(samples=max(1, int(clip.samples * clip.perturbation))), rate)
    wave = soxr.resample(wave, rate * clip.perturbation, rate)[: samples_at(clip.samples, rate)]
    return np.pad(wave, (0, samples_at(clip.samples, rate) - len(wave)))


def lacks_copy(clip: Clip) -> bool:
    """Whether a clip should be read from a decoded copy of its recording, which has not been made."""
    if clip.start < MAX_SAMPLES_SKIPPED or _copy_of(clip).exists():
        return False
    with opened(Path(clip.path)) as file:
        return not file.seeks


def make_copy(clip: Clip, rate: int = SAMPLE_RATE) -> bool:
    """Make the decoded copy of a clip's recording. Return False if there is no room for it."""
    with opened(Path(clip.path)) as file:
        return write_copy(_copy_of(clip, rate), _resampled(file, clip, rate))


def _read_part(clip: Clip, rate: int) -> np.ndarray:
    path, start, count = Path(clip.path), clip.start * rate // SAMPLE_RATE, samples_at(clip.samples, rate)
    is_late = clip.start >= MAX_SAMPLES_SKIPPED
    wave = read_copy(_copy_of(clip, rate), start, count) if is_late else None
    if wave is None:
        with opened(path) as file:
            if is_late and not file.seeks and make_copy(clip, rate):
                wave = read_copy(_copy_of(clip, rate), start, count)
            wave = _decode_part(file, clip, rate) if wave is None else wave
    if not are_usable(wave):
        raise AudioError(path, "it has samples that are not finite, or over 4e9 where 1 is full scale")
    # One sample at 16 kHz may be lost to rounding, and one more in converting the count.
    if len(wave) < count - samples_at(1, rate) - (rate != SAMPLE_RATE):
        raise AudioError(path, "it is shorter than when it was checked")
    return np.pad(wave, (0, count - len(wave)))


def _decode_part(file: Decoder, clip: Clip, rate: int) -> np.ndarray:
    own_rate, margin = _rate(file.rate, clip.speed), samples_at(_MARGIN, rate)
    start, count = clip.start * rate // SAMPLE_RATE, samples_at(clip.samples, rate)
    # Start reading at a point where the file's samples and the resampled ones are aligned.
    period = rate // gcd(own_rate, rate)
    first = max(0, start - margin) // period * period
    stop = start + count + margin
    wave = _mono(file.read(first * own_rate // rate, (stop - first) * own_rate // rate), clip.channel)
    if not len(wave):
        raise AudioError(Path(clip.path), "its samples are missing")
    if own_rate != rate:
        wave = soxr.resample(wave, own_rate, rate)
    return wave[start - first :][:count]


def _copy_of(clip: Clip, rate: int = SAMPLE_RATE) -> Path:
    return copy_path(Path(clip.path), (clip.channel, clip.speed, *[rate] * (rate != SAMPLE_RATE)))


def _resampled(file: Decoder, clip: Clip, rate: int) -> Iterator[np.ndarray]:
    """Yield the whole recording at `rate`, with the clip's channel and speed."""
    waves, own_rate = (_mono(block, clip.channel) for block in file.blocks()), _rate(file.rate, clip.speed)
    if own_rate == rate:
        yield from waves
        return
    stream = soxr.ResampleStream(own_rate, rate, 1)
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
