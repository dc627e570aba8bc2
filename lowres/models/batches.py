"""A micro-batch for the composed model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowres.config.settings import Settings
from lowres.engines.cuda import send
from lowres.models.chat import Turn
from lowres.models.packing import Packing, pack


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


class Row(NamedTuple):
    audio: range  # among the projector's outputs
    turn: Turn


def end_to_end(clips: Sequence[Tensor], window: int) -> Tensor:
    """Clips' frames in one row. Zeros fill each clip's last window, so that the projector never mixes two."""
    lengths = [len(frames) + -len(frames) % window for frames in clips]
    row = clips[0].new_zeros(sum(lengths), clips[0].shape[1])
    for piece, frames in zip(row.split(lengths), clips, strict=True):
        piece[: len(frames)] = frames
    return row


def lay_out(clips: Clips, opening: list[int], rows: Sequence[Row], settings: Settings) -> AudioTextBatch:
    """Each row is `opening`, its audio, then its turn."""
    # Audio tokens count down from -1. A response's last token is only predicted, never read.
    sequences = [
        [*opening, *range(~audio.start, ~audio.stop, -1), *turn.prompt, *turn.response[:-1]] for audio, turn in rows
    ]
    packing = None
    if settings.packing:
        packed, places, packing = pack(sequences, len(opening), share=settings.shared_prefixes)
        tokens = np.array([packed])
    else:
        longest = max(map(len, sequences))
        tokens = np.array([sequence + [0] * (longest - len(sequence)) for sequence in sequences])
        places = [number * longest + np.arange(len(sequence)) for number, sequence in enumerate(sequences)]
    audio_places = np.flatnonzero(tokens < 0)
    predicting = [row[len(row) - len(turn.response) :] for row, (_, turn) in zip(places, rows, strict=True)]
    return AudioTextBatch(
        clips=clips,
        input_ids=torch.tensor(tokens.clip(min=0)),
        packing=packing,
        audio_tokens=torch.tensor(~tokens.flatten()[audio_places]),
        audio_places=torch.tensor(audio_places),
        target_places=torch.tensor(np.concatenate(predicting)),
        predicting=torch.tensor(np.unique(np.concatenate(predicting))),
        target_ids=torch.tensor(np.array([token for _, turn in rows for token in turn.response], dtype=np.int64)),
    )
