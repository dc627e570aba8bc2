"""Decode audio files at their own sample rate: with libsndfile, which mostly seeks quickly, or else with FFmpeg."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import soundfile

from lowres.errors import LowresError
from lowres.files.locations import shown

if TYPE_CHECKING:
    import av

# libsndfile reads a truncated WAV without an error, and only logs that the header states a larger size.
_WAV_SIZE_MISMATCH = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_LENGTH_UNKNOWN = 2**30  # a program that writes to a pipe states a size of about 2 or 4 GiB
# libsndfile says that it can seek in these formats and encodings, and then fails to.
_FAULTY_SEEKING = re.compile("PAF|SDS|DWVW")
_ID3_HEADER = 10
# The frame that states an MP3's length comes first after its tags.
_MP3_HEADER = 256
# Some float files are scaled like 32-bit integers. Far above that, a spectrogram's squares overflow.
_MAX_AMPLITUDE = 2**32
_BLOCK_FRAMES = 2**15
# The channels of a file are compared in this many blocks, unless it is decoded whole anyway.
_BLOCKS_COMPARED = 4
_SILENCE = 0.003
# Channels cancel if their mix has less than this share of the power that unrelated channels would give.
_MIN_SHARE_IN_MIX = 0.2


class AudioError(LowresError):
    def __init__(self, path: Path, reason: str | None = None) -> None:
        problem = f"cannot read the audio ({reason})" if reason else "no such audio file"
        super().__init__(problem, where=shown(path), fix="save the file again" if reason else "check the path")
        self.path = path


class AudioHeader(NamedTuple):
    frames: int
    rate: int
    channels: int
    has_bad_samples: bool = False  # somewhere in the file; see `are_usable`
    peak: float = 0.0  # of the samples that were looked at, where 1 is full scale
    cancels: bool = False  # little is left of the channels when they are mixed


def are_usable(samples: np.ndarray) -> bool:
    """Whether all the samples are finite, and small enough to compute with."""
    return bool((np.abs(samples) <= _MAX_AMPLITUDE).all())


class Decoder:
    """Reads a file from its start. It serves one call of `header`, `read` or `blocks`."""

    seeks = False

    def __init__(self, blocks: Iterator[np.ndarray], rate: int, channels: int) -> None:
        self._blocks, self.rate, self.channels = blocks, rate, channels

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield all the samples, in arrays of (frames, channels)."""
        return self._blocks

    def header(self) -> AudioHeader:
        return self._measure(self._blocks)

    def read(self, start: int, count: int) -> np.ndarray:
        kept, at = [np.zeros((0, self.channels), "float32")], 0
        for block in self._blocks:
            if at + len(block) > start:
                kept.append(block[max(start - at, 0) : start + count - at])
            if (at := at + len(block)) >= start + count:
                break
        return np.concatenate(kept)

    def _measure(self, blocks: Iterable[np.ndarray]) -> AudioHeader:
        frames, usable, peak, power, power_of_sum = 0, True, 0.0, 0.0, 0.0
        for block in filter(len, blocks):
            frames += len(block)
            if not (largest := float(np.abs(block).max())) <= _MAX_AMPLITUDE:
                usable = False
                continue
            peak = max(peak, largest)
            if self.channels > 1:
                products = block.T @ block  # of each pair of channels
                power, power_of_sum = power + float(products.trace()), power_of_sum + float(products.sum())
        return AudioHeader(frames, self.rate, self.channels, not usable, peak, power_of_sum < _MIN_SHARE_IN_MIX * power)


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Keep soundfile from seeking after every read, which restarts an MP3's decoder."""
        return False


class _SndfileDecoder(Decoder):
    def __init__(self, file: _SoundFile) -> None:
        super().__init__(self._from_start(), file.samplerate, file.channels)
        self._file = file
        self._can_seek = soundfile.SoundFile.seekable(file) and not _FAULTY_SEEKING.search(file.format + file.subtype)
        self.seeks = self._can_seek and file.format != "MP3"  # a seek in an MP3 scans all that comes before

    def header(self) -> AudioHeader:
        file = self._file
        # A download that was cut short still has its whole header.
        mismatch = _WAV_SIZE_MISMATCH.search(file.extra_info)
        if mismatch and 1.01 * int(mismatch[2]) < int(mismatch[1]) < _LENGTH_UNKNOWN:
            raise ValueError("it ends before its header says")
        if not self._can_seek:
            return super().header()
        header = self._measure(self._blocks if file.subtype in ("FLOAT", "DOUBLE") else self._to_compare())
        if not len(self._read_at(file.frames - 1, 1)):
            raise ValueError("it ends before its header says")
        return header._replace(frames=file.frames)

    def read(self, start: int, count: int) -> np.ndarray:
        return self._read_at(start, count) if self.seeks else super().read(start, count)

    def _to_compare(self) -> Iterator[np.ndarray]:
        step = max(_BLOCK_FRAMES, self._file.frames // _BLOCKS_COMPARED)
        spread = (self._read_at(start, _BLOCK_FRAMES) for start in range(0, self._file.frames, step))
        audible = (block for block in self._blocks if np.abs(block).max() > _SILENCE)
        return islice(spread if self.seeks else audible, _BLOCKS_COMPARED if self.channels > 1 else 0)

    def _from_start(self) -> Iterator[np.ndarray]:
        while len(block := self._next(_BLOCK_FRAMES)):
            yield block

    def _read_at(self, start: int, count: int) -> np.ndarray:
        self._file.seek(start := min(start, self._file.frames))
        return self._next(min(count, self._file.frames - start))

    def _next(self, count: int) -> np.ndarray:
        return self._file.read(count, dtype="float32", always_2d=True)


@contextmanager
def opened(path: Path) -> Iterator[Decoder]:
    try:
        if not path.is_file():
            raise AudioError(path)
        if not path.stat().st_size:  # PyAV would print a traceback
            raise AudioError(path, "the file is empty")
        with _sndfile(path) or _ffmpeg(path) as file:
            yield _SndfileDecoder(file) if isinstance(file, _SoundFile) else file
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        raise AudioError(path, reason.rstrip(".")) from error


def _sndfile(path: Path) -> _SoundFile | None:
    try:
        file = _SoundFile(path)
    except (soundfile.SoundFileError, TypeError):  # TypeError: a headerless .raw file
        return None
    # A streamed file may not state its length. libsndfile would then guess it, or take it as 0, and stop reading there.
    if not 0 < file.frames < 2**62 or (file.format == "MP3" and not _states_its_length(path)):
        file.close()
        return None
    return file


def _states_its_length(mp3: Path) -> bool:
    with mp3.open("rb") as file:
        head = file.read(_ID3_HEADER)
        tags = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head.startswith(b"ID3") else 0
        file.seek(tags)
        frame = file.read(_MP3_HEADER)
    return b"Xing" in frame or b"Info" in frame


@contextmanager
def _ffmpeg(path: Path) -> Iterator[Decoder]:
    """Open a file with FFmpeg. It is never asked to seek, since many of its containers seek inexactly."""
    import av  # slow to import, and seldom needed

    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
        with path.open("rb") as raw, av.open(raw, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio stream")
            frames = container.decode(audio=0)
            if (first := next(frames, None)) is None:
                raise ValueError("it holds no samples")
            yield Decoder(_as_arrays(first, frames), first.sample_rate, first.layout.nb_channels)
    except av.FFmpegError as error:
        raise ValueError("it is damaged, or in no known format") from error


def _as_arrays(first: "av.AudioFrame", rest: Iterator["av.AudioFrame"]) -> Iterator[np.ndarray]:
    """Convert frames to floats with the first one's rate and channels, which may change where files were joined."""
    import av

    for _, alike in groupby(chain([first], rest), lambda it: (it.sample_rate, it.layout.nb_channels)):
        resampler = av.AudioResampler("flt", first.layout, first.sample_rate, frame_size=_BLOCK_FRAMES)
        for frame in chain(alike, [None]):
            yield from (block.to_ndarray().reshape(block.samples, -1) for block in resampler.resample(frame))
