"""The micro-batch of the composed model, and how rows of text and audio are laid out in it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowres.config.settings import Settings
from lowres.device.cuda import send
from lowres.models.chat import AUDIO, Pieces
from lowres.models.encoders.base import EncoderFamily
from lowres.models.packing.attention import Packing
from lowres.models.packing.rows import pack


class Clips(NamedTuple):
    """The distinct clips of a batch. A clip that several rows use is here only once."""

    values: Tensor  # the encoder's input, or its cached frames as `concat_frames` joins them
    samples: list[int]
    frames: list[int]

    @classmethod
    def of_waves(cls, encoder: EncoderFamily, waves: Sequence[np.ndarray]) -> "Clips":
        samples = [len(wave) for wave in waves]
        return cls(encoder.features(waves), samples, [encoder.frames(count) for count in samples])

    @classmethod
    def dummy(cls, encoder: EncoderFamily, count: int, samples: int) -> "Clips":
        return cls(encoder.dummy_features(count, samples), [samples] * count, [encoder.frames(samples)] * count)


NO_CLIPS = Clips(torch.zeros(0), [], [])


class AudioTextBatch(NamedTuple):
    """A micro-batch of audio and text. A "place" is an index into the flattened `input_ids`.

    Indices are used instead of masks, so that no shape depends on values and nothing synchronizes the device.
    """

    clips: Clips
    # One packed row, or right-padded rows (causal attention ignores that padding). Ids at audio places are 0.
    input_ids: Tensor
    packing: Packing | None
    audio_tokens: Tensor  # indices into the projector's outputs
    audio_places: Tensor
    target_places: Tensor  # for each target, the place that predicts it
    unique_target_places: Tensor  # `target_places` without repeats, which come from rows with a shared prefix
    target_ids: Tensor

    def to(self, device: torch.device) -> "AudioTextBatch":
        return send(self, device)


class Questions(NamedTuple):
    """A batch of prompts for generation."""

    rows: AudioTextBatch  # not packed
    lengths: list[int]
    limits: list[int]  # the maximum number of new tokens for each row
    stop_ids: list[int]
    beams: int = 1
    sampler: Any = None  # a LogitsProcessor of transformers, which makes the choice of each token


class TokenIds(NamedTuple):
    """Rows of text for the LLM's own forward pass, with which lowres's is compared."""

    input_ids: Tensor


class TokenRow(NamedTuple):
    audio: list[range]  # each clip's tokens, as indices into the projector's outputs
    pieces: Pieces

    def tokens_and_targets(self) -> tuple[list[int], list[int]]:
        """Return the row's token ids and the positions of its targets. Audio token `i` gets the id `-1 - i`."""
        tokens: list[int] = []
        targets: list[int] = []
        clips = (range(~clip.start, ~clip.stop, -1) for clip in self.audio)
        for number, piece in enumerate(self.pieces):
            if number % 2:
                targets += range(len(tokens), len(tokens) + len(piece))
            for token in piece:
                tokens += next(clips) if token == AUDIO else (token,)
        # If the last token is a target, it is only predicted, so it is left out of the input.
        return tokens[: len(tokens) - (targets[-1:] == [len(tokens) - 1])], targets


def concat_frames(clips: Sequence[Tensor], window: int) -> Tensor:
    """Concatenate clips' frames. Each clip is zero-padded to whole windows, so that the projector never mixes two."""
    lengths = [len(frames) + -len(frames) % window for frames in clips]
    row = clips[0].new_zeros(sum(lengths), clips[0].shape[1])
    for start, frames in zip(accumulate(lengths, initial=0), clips, strict=False):
        row[start : start + len(frames)] = frames
    return row


def make_batch(
    clips: Clips, opening: int, rows: Sequence[TokenRow], settings: Settings, *, varlen: bool
) -> AudioTextBatch:
    """Pack or pad the rows into a batch. Most rows share a prefix of `opening` tokens."""
    sequences, targets = zip(*(row.tokens_and_targets() for row in rows), strict=True)
    packing = None
    if settings.packing:
        packed = pack(sequences, share=settings.shared_prefixes)
        tokens, places, packing = np.array([packed.tokens]), packed.places, Packing.of(packed, opening, varlen=varlen)
    else:
        longest = max(map(len, sequences))
        tokens = np.array([sequence + [0] * (longest - len(sequence)) for sequence in sequences])
        places = [number * longest + np.arange(len(sequence)) for number, sequence in enumerate(sequences)]
    audio_places = np.flatnonzero(tokens < 0)
    target_places = [row[np.array(at, dtype=np.int64) - 1] for row, at in zip(places, targets, strict=True)]
    target_ids = [token for row in rows for piece in row.pieces[1::2] for token in piece]
    return AudioTextBatch(
        clips=clips,
        input_ids=torch.tensor(tokens.clip(min=0)),
        packing=packing,
        audio_tokens=torch.tensor(~tokens.flatten()[audio_places]),
        audio_places=torch.tensor(audio_places),
        target_places=torch.tensor(np.concatenate(target_places)),
        unique_target_places=torch.tensor(np.unique(np.concatenate(target_places))),
        target_ids=torch.tensor(np.array(target_ids, dtype=np.int64)),
    )
