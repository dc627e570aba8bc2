"""The audio-LLM module, which is the same for every family: an encoder, a projector and a causal LM."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from lowres.models.batches import AudioTextBatch, Clips, concat_frames
from lowres.models.causal_lm import CausalLm
from lowres.models.projectors import Projector


class ComposedModel(CausalLm):
    frozen: nn.Module | None
    encoder: nn.Module | None
    projector: Projector

    def __init__(
        self,
        frozen: nn.Module | None,
        encoder: nn.Module | None,
        projector: Projector,
        llm: Any,
        *,
        pools: bool,
        sharded: bool,
    ) -> None:
        """Audio is encoded by `frozen`, or by `encoder` if the run has its own encoder weights.

        With `pools`, `encoder` runs on the output of `frozen`. If no module encodes audio, batches hold the frames.
        """
        super().__init__(llm, sharded=sharded, frozen=frozen, encoder=encoder, projector=projector)
        self._pools = pools

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.frozen.eval()
        for module in self.encoder.modules() if self.encoder else ():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()  # its statistics would depend on the micro-batch, and are not saved
        return self

    def embed(self, batch: AudioTextBatch) -> Tensor:
        audio = embedding(batch.audio_tokens, self.projector(self._frames(batch.clips)[None])[0])
        text = super().embed(batch)
        return text.flatten(0, 1).index_put((batch.audio_places,), audio.to(text.dtype)).view_as(text)

    def _frames(self, clips: Clips) -> Tensor:
        frames = clips.values
        if encoder := self.frozen or (None if self._pools else self.encoder):
            if self._sharded and torch.is_grad_enabled() and any(it.requires_grad for it in encoder.parameters()):
                frames = frames.detach().requires_grad_()  # see GATHER_WHOLE
            encoded = encoder(frames, clips.samples)
            frames = concat_frames(
                [row[:count] for row, count in zip(encoded, clips.frames, strict=True)], self.projector.window
            )
        return self.encoder(frames) if self.encoder and self._pools else frames
