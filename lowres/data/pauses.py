"""Cut a long recording into pieces, at its pauses."""

from collections.abc import Iterator

import numpy as np

from lowres.data.audio import SAMPLE_RATE

_FRAME = SAMPLE_RATE // 100
# Loudness is averaged over this many frames, so that a pause between words beats the gap before a consonant.
_PAUSE_FRAMES = 21
# A place is as good for a cut as the quietest one if it has at most this many times its power.
_AS_QUIET = 2
# A frame is silent if it has less than this share of the loudest one's power, which is 60 dB down.
_SILENCE = 1e-6
_MARGIN_FRAMES = 10


def cut_at_pauses(wave: np.ndarray, max_samples: int) -> list[tuple[int, int]]:
    """Return the start and end of each piece, none longer than `max_samples`. Silence around the pieces is left out."""
    if len(wave) <= max_samples:
        return [(0, len(wave))]
    frames = np.pad(wave, (0, -len(wave) % _FRAME)).reshape(-1, _FRAME)
    power = np.einsum("ij,ij->i", frames, frames, dtype=np.float64)
    pieces = _pieces(power, max(2, max_samples // _FRAME))
    return [(start * _FRAME, min(end * _FRAME, len(wave))) for start, end in pieces]


def _pieces(power: np.ndarray, longest: int) -> Iterator[tuple[int, int]]:
    silence, shortest = power.max() * _SILENCE, max(1, longest // 8)
    sounding, width = np.flatnonzero(power > silence), min(_PAUSE_FRAMES, shortest)
    loudness, cut = np.convolve(power, np.ones(width) / width, "same") + silence, 0
    while (at := sounding.searchsorted(cut)) < len(sounding):
        start, cut = max(cut, sounding[at] - min(_MARGIN_FRAMES, shortest - 1)), len(power)
        if (left := sounding[-1] + 1 - start) > longest:
            cut = start + shortest + _last_pause(loudness[start + shortest : start + min(longest, left - shortest) + 1])
        last = sounding[sounding.searchsorted(cut) - 1]
        yield int(start), int(min(cut, last + 1 + _MARGIN_FRAMES, start + longest))


def _last_pause(loudness: np.ndarray) -> int:
    """Return the middle of the last stretch that is about as quiet as the quietest."""
    quiet = np.flatnonzero(loudness <= _AS_QUIET * loudness.min())
    stretch = np.split(quiet, np.flatnonzero(np.diff(quiet) > 1) + 1)[-1]
    # In a steady sound every place is quiet enough, and the longest piece is best.
    return int(stretch[-1] if len(stretch) == len(loudness) else stretch[len(stretch) // 2])
