"""Add noise to training clips, and mask their spectrograms. Each draw depends on the seed, the clip and the epoch."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from lowres.config.stage import Stage
from lowres.data.audio import SAMPLE_RATE, Clip, read_clip, whole
from lowres.data.audio_folders import audio_files
from lowres.data.index import Example
from lowres.files.checksums import files_checksum

NOISE_KEY = "data.augment.noise.path"
_SAMPLES_PER_MEL = SAMPLE_RATE // 100
# Two masks along each axis. The paper's wider ones are for training from scratch, and slow a short fine-tuning down.
_MASKS = 2
_MAX_SHARE_OF_BINS = 1 / 8
_MAX_SHARE_OF_FRAMES = 1 / 20
_NOISE, _MASK = 0, 1


class Augmenter:
    def __init__(self, stage: Stage) -> None:
        self._spec, self._seed = stage.data.augment, stage.seed

    def read(self, clip: Clip, epoch: int | None, rate: int = SAMPLE_RATE) -> np.ndarray:
        """Read a clip, perhaps with noise. Outside training there is no epoch, and nothing is added."""
        wave, spec = read_clip(clip, rate), self._spec.noise
        if not spec or epoch is None or (random := self._random(clip, epoch, _NOISE)).rand() >= spec.probability:
            return wave
        source = self._noises[random.randint(len(self._noises))]
        start = random.randint(max(source.samples - clip.samples, 0) + 1)
        noise = read_clip(source._replace(start=start, samples=min(clip.samples, source.samples)), rate)
        return with_noise(wave, noise, random.uniform(spec.snr[0], spec.snr[-1]))

    def mask(self, spectrograms: np.ndarray, clips: Sequence[Clip], epoch: int | None) -> None:
        """Apply SpecAugment in place to each clip's (bins, frames). The padding after a clip is left as it is."""
        if not self._spec.spec_augment or epoch is None:
            return
        for padded, clip in zip(spectrograms, clips, strict=True):
            values, random = padded[:, : max(1, clip.samples // _SAMPLES_PER_MEL)], self._random(clip, epoch, _MASK)
            (bins, frames), mean = values.shape, values.mean()
            widest = bins * _MAX_SHARE_OF_BINS, frames * _MAX_SHARE_OF_FRAMES
            for view, most in zip((values, values.T), widest, strict=True):
                for width in random.randint(int(most) + 1, size=_MASKS):
                    start = random.randint(len(view) - width + 1)
                    view[start : start + width] = mean

    def _random(self, clip: Clip, epoch: int, purpose: int) -> np.random.RandomState:
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        numbers = self._seed, epoch, purpose, clip.content, clip.start, clip.samples, clip.channel or 0
        return np.random.RandomState([part for number in numbers for part in divmod(number, 2**32)])

    @cached_property
    def _noises(self) -> list[Clip]:
        assert self._spec.noise
        return [whole(path) for path in audio_files(Path(self._spec.noise.path))[0]]


def epoch_of(examples: Sequence[Example]) -> int | None:
    """Return the epoch of a training batch, which never spans two, or None for any other batch."""
    return examples[0].get("epoch")


def with_noise(wave: np.ndarray, noise: np.ndarray, snr: float) -> np.ndarray:
    """Add noise, `snr` dB below the wave's power. A short noise is repeated, and digital silence adds nothing."""
    noise = np.resize(noise, len(wave))
    wave_power, noise_power = (np.square(it, dtype=np.float64).mean() for it in (wave, noise))
    if not noise_power:
        return wave
    return (wave + noise * np.sqrt(wave_power / noise_power / 10 ** (snr / 10))).astype(np.float32)


def checked_noise(folder: Path) -> str:
    """Check that every noise file can be read, and return a checksum of them all."""
    paths = audio_files(folder, NOISE_KEY)[0]
    for path in paths:
        whole(path)
    return files_checksum(paths)
