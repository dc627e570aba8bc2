"""A micro-batch for the composed model."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowres.config.settings import Settings
from lowres.device.cuda import send
from lowres.models.chat import AUDIO, Pieces
from lowres.models.packing.attention import Packing
from lowres.models.packing.rows import pack


class Clips(NamedTuple):
    """Each clip once, however many rows name it."""

    values: Tensor  # the encoder's input or, from its cache, its frames as `end_to_end` lays them
    samples: list[int]
    frames: list[int]


class AudioTextBatch(NamedTuple):
    """Places count along the flattened `input_ids`.

    They are indices, not masks, so that no shape depends on values and the device is never waited for.
    """

    clips: Clips
    # One packed row, or rows padded on the right, where causal attention never looks. Anything at the audio's places.
    input_ids: Tensor
    packing: Packing | None
    audio_tokens: Tensor  # among the projector's outputs
    audio_places: Tensor
    target_places: Tensor  # those that predict the targets
    predicting: Tensor  # the same, each once: rows that begin alike share some
    target_ids: Tensor

    def to(self, device: torch.device) -> "AudioTextBatch":
        return send(self, device)


class Questions(NamedTuple):
    """Rows to be continued."""

    rows: AudioTextBatch  # not packed
    lengths: list[int]
    limits: list[int]  # on each row's new tokens
    stop_ids: list[int]


class TokenRow(NamedTuple):
    audio: list[range]  # each clip's tokens, among the projector's outputs
    pieces: Pieces

    def spelt_out(self) -> tuple[list[int], list[int]]:
        """Its tokens, those of the audio counting down from -1, and the positions of the targets."""
        tokens: list[int] = []
        targets: list[int] = []
        clips = (range(~clip.start, ~clip.stop, -1) for clip in self.audio)
        for number, piece in enumerate(self.pieces):
            if number % 2:
                targets += range(len(tokens), len(tokens) + len(piece))
            for token in piece:
                tokens += next(clips) if token == AUDIO else (token,)
        # A last target is only predicted, never read.
        return tokens[: len(tokens) - (targets[-1:] == [len(tokens) - 1])], targets


def end_to_end(clips: Sequence[Tensor], window: int) -> Tensor:
    """Clips' frames in one row. Zeros fill each clip's last window, so that the projector never mixes two."""
    lengths = [len(frames) + -len(frames) % window for frames in clips]
    row = clips[0].new_zeros(sum(lengths), clips[0].shape[1])
    for start, frames in zip(accumulate(lengths, initial=0), clips, strict=False):
        row[start : start + len(frames)] = frames
    return row


def lay_out(
    clips: Clips, opening: int, rows: Sequence[TokenRow], settings: Settings, *, varlen: bool
) -> AudioTextBatch:
    """Rows usually have their first `opening` tokens in common."""
    sequences, targets = zip(*(row.spelt_out() for row in rows), strict=True)
    packing = None
    if settings.packing:
        packed = pack(sequences, share=settings.shared_prefixes)
        tokens, places, packing = np.array([packed.tokens]), packed.places, Packing.of(packed, opening, varlen=varlen)
    else:
        longest = max(map(len, sequences))
        tokens = np.array([sequence + [0] * (longest - len(sequence)) for sequence in sequences])
        places = [number * longest + np.arange(len(sequence)) for number, sequence in enumerate(sequences)]
    audio_places = np.flatnonzero(tokens < 0)
    predicting = [row[np.array(own, dtype=np.int64) - 1] for row, own in zip(places, targets, strict=True)]
    return AudioTextBatch(
        clips=clips,
        input_ids=torch.tensor(tokens.clip(min=0)),
        packing=packing,
        audio_tokens=torch.tensor(~tokens.flatten()[audio_places]),
        audio_places=torch.tensor(audio_places),
        target_places=torch.tensor(np.concatenate(predicting)),
        predicting=torch.tensor(np.unique(np.concatenate(predicting))),
        target_ids=torch.tensor(
            np.array([token for row in rows for piece in row.pieces[1::2] for token in piece], dtype=np.int64)
        ),
    )
