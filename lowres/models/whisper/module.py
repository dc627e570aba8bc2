"""Whisper's encoder and decoder as one module, whose loss makes logits only at the targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from transformers import WhisperConfig, WhisperForConditionalGeneration

from lowres.device.cuda import send
from lowres.models.chunked_head import ChunkedHead
from lowres.models.whisper.decoding import Request, transcribe


class WhisperBatch(NamedTuple):
    """A micro-batch with one window of audio for each row."""

    audio: Tensor  # the log-mel features or, if `encoded`, the encoder's frames
    encoded: bool
    input_ids: Tensor  # padded on the right, which causal attention ignores
    target_places: Tensor  # for each target, the index into the flattened `input_ids` that predicts it
    target_ids: Tensor

    @classmethod
    def of(cls, audio: Tensor, rows: Sequence[Sequence[list[int]]], *, encoded: bool) -> "WhisperBatch":
        """Make a batch from each row's context, which ends with the start token, and its labels."""
        inputs = [context + labels[:-1] for context, labels in rows]
        longest = max(map(len, inputs))
        places = [at * longest + len(context) - 1 + np.arange(len(labels)) for at, (context, labels) in enumerate(rows)]
        return cls(
            audio,
            encoded,
            torch.tensor(np.array([row + [0] * (longest - len(row)) for row in inputs])),
            torch.tensor(np.concatenate(places)),
            torch.tensor(np.array([token for _, labels in rows for token in labels], dtype=np.int64)),
        )

    def to(self, device: torch.device) -> "WhisperBatch":
        return send(self, device)


class WhisperModule(nn.Module):
    def __init__(self, encoder: Any, decoder: Any, config: WhisperConfig, dtype: torch.dtype, *, sharded: bool) -> None:
        """`encoder` is None if every batch brings cached frames. `dtype` is the one that the passes compute in."""
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        tied = nn.Linear(1, 1, bias=False, device="meta")
        tied.weight = decoder.embed_tokens.weight
        self.head = ChunkedHead(tied, 1, None)
        self._config, self._dtype, self._sharded = config, dtype, sharded

    def forward(self, batch: WhisperBatch | Request) -> Any:
        """Return the summed loss. For a `Request`, return its transcripts."""
        if isinstance(batch, Request):
            return transcribe(self._stock(), batch, lockstep=self._sharded and torch.distributed.get_world_size() > 1)
        hidden = self.decode(batch, use_cache=False).last_hidden_state
        return self.head(embedding(batch.target_places, hidden.flatten(0, 1)), batch.target_ids)

    def decode(self, batch: WhisperBatch, *, use_cache: bool) -> Any:
        frames = batch.audio if batch.encoded else self.encoder(batch.audio.to(self._dtype)).last_hidden_state
        # Cast once here, or under autocast every decoder layer would keep copies of its own.
        return self.decoder(batch.input_ids, encoder_hidden_states=frames.to(self._dtype), use_cache=use_cache)

    def _stock(self) -> WhisperForConditionalGeneration:
        """Put the parts into transformers' own model, which has Whisper's decoding."""
        with torch.device("meta"):
            stock = WhisperForConditionalGeneration(self._config)
        stock.model.encoder, stock.model.decoder = self.encoder, self.decoder
        stock.set_output_embeddings(self.head)
        return stock.eval()
