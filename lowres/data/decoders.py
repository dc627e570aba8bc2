"""Decode audio files at their own sample rate: with libsndfile, which seeks quickly, or else with FFmpeg."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from lowres.errors import LowresError
from lowres.files.locations import shown

# Containers that hold their own audio. FFmpeg also opens playlists, which could make it read other files and URLs.
_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,avi,caf,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,wav,wv"
# libsndfile reads a truncated WAV without an error, and only logs that the header states a larger size.
_WAV_SIZE_MISMATCH = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_LENGTH_UNKNOWN = 2**30  # a program that writes to a pipe states a size of about 2 or 4 GiB
_ID3_HEADER = 10
# The frame that states an MP3's length comes first after its tags.
_MP3_HEADER = 256
# Some float files are scaled like 32-bit integers. Far above that, a spectrogram's squares overflow.
_MAX_AMPLITUDE = 2**32
_SCANNED_FRAMES = 2**20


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


def are_usable(samples: np.ndarray) -> bool:
    """Whether all the samples are finite, and small enough to compute with."""
    return bool((np.abs(samples) <= _MAX_AMPLITUDE).all())


class _Sndfile:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self.rate: int = file.samplerate

    def header(self) -> AudioHeader:
        file = self._file
        # A download that was cut short still has its whole header.
        mismatch = _WAV_SIZE_MISMATCH.search(file.extra_info)
        cut_short = mismatch and 1.01 * int(mismatch[2]) < int(mismatch[1]) < _LENGTH_UNKNOWN
        if cut_short or (file.frames > 0 and not len(self.read(file.frames - 1, 1))):
            raise ValueError("it ends before its header says")
        starts = range(0, file.frames, _SCANNED_FRAMES) if file.subtype in ("FLOAT", "DOUBLE") else ()
        usable = all(are_usable(self.read(start, _SCANNED_FRAMES)) for start in starts)
        return AudioHeader(file.frames, self.rate, file.channels, not usable)

    def read(self, start: int, count: int) -> np.ndarray:
        self._file.seek(min(start, self._file.frames))
        return self._file.read(count, dtype="float32", always_2d=True)


class _Ffmpeg:
    """A reader that always decodes from the start, since these containers have inexact lengths and seeking."""

    def __init__(self, blocks: Iterator[tuple[np.ndarray, int]]) -> None:
        first, self.rate = next(blocks, (np.zeros((0, 1), "float32"), 1))
        self._channels = first.shape[1]
        self._blocks = chain([first], (block for block, _ in blocks))

    def header(self) -> AudioHeader:
        frames, usable = 0, True
        for block in self._blocks:
            frames, usable = frames + len(block), usable and are_usable(block)
        return AudioHeader(frames, self.rate, self._channels, not usable)

    def read(self, start: int, count: int) -> np.ndarray:
        kept, at = [np.zeros((0, self._channels), "float32")], 0
        for block in self._blocks:
            if at + len(block) > start:
                kept.append(block[max(start - at, 0) : start + count - at])
            if (at := at + len(block)) >= start + count:
                break
        return np.concatenate(kept)


@contextmanager
def opened(path: Path) -> Iterator[_Sndfile | _Ffmpeg]:
    """Open an audio file for one call of `header` or `read`. `read` returns an array of (frames, channels)."""
    try:
        if not path.is_file():
            raise AudioError(path)
        if not path.stat().st_size:  # PyAV would print a traceback
            raise AudioError(path, "the file is empty")
        with _sndfile(path) or _ffmpeg(path) as file:
            yield _Sndfile(file) if isinstance(file, soundfile.SoundFile) else file
    except (soundfile.SoundFileError, OSError, ValueError) as error:
        reason = getattr(error, "error_string", None) or getattr(error, "strerror", None) or str(error)
        raise AudioError(path, reason.rstrip(".")) from error


def _sndfile(path: Path) -> soundfile.SoundFile | None:
    try:
        file = soundfile.SoundFile(path)
    except (soundfile.SoundFileError, TypeError):  # TypeError: a headerless .raw file
        return None
    # A streamed file may not state its length. libsndfile would then guess it, and stop reading there.
    if not 0 <= file.frames < 2**62 or (file.format == "MP3" and not _states_its_length(path)):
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
def _ffmpeg(path: Path) -> Iterator[_Ffmpeg]:
    import av  # slow to import, and seldom needed

    try:
        with path.open("rb") as raw, av.open(raw, "r", options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio stream")
            as_floats = av.AudioResampler(format="flt")
            frames = (part for frame in container.decode(audio=0) for part in as_floats.resample(frame))
            yield _Ffmpeg((frame.to_ndarray().reshape(frame.samples, -1), frame.sample_rate) for frame in frames)
    except av.FFmpegError as error:
        raise ValueError("it is damaged, or in no known format") from error
