"""The composed model: a frozen encoder, a projector and a causal LM."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig


@dataclass(frozen=True)
class AudioTextBatch:
    """Rows padded on the right, where causal attention never looks: the LLM needs no mask."""

    features: Tensor
    samples: list[int]
    frames: Tensor  # (batch,)
    input_ids: Tensor  # (batch, length); anything at the audio's places
    # Index tensors, not masks, so that no shape depends on values and the device is never waited for.
    audio_rows: Tensor  # for each audio token: its row,
    audio_tokens: Tensor  # its number within the clip,
    audio_columns: Tensor  # and its place in the row
    target_rows: Tensor
    target_columns: Tensor  # the place that predicts each target
    target_ids: Tensor

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved)


class ComposedModel(nn.Module):
    def __init__(self, encoder: nn.Module, projector: nn.Module, llm: Any) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False).eval()
        self.projector = projector
        self.llm = llm

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()  # no dropout or masking in a frozen encoder
        return self

    def forward(self, batch: AudioTextBatch) -> Tensor:
        """The loss, summed over the targets."""

        def keep_targets(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][batch.target_rows, batch.target_columns][None]

        # Only the targets reach the head. A hook leaves in place what each LLM does to its logits afterwards.
        with self.llm.get_output_embeddings().register_forward_pre_hook(keep_targets):
            logits = self.llm(inputs_embeds=self.embed(batch), use_cache=False).logits
        return cross_entropy(logits.squeeze(0).float(), batch.target_ids, reduction="sum")

    def embed(self, batch: AudioTextBatch) -> Tensor:
        with torch.no_grad():
            frames = self.encoder(batch.features, batch.samples)
            # A clip's last token must see the same zeros whatever else is in the batch.
            beyond = torch.arange(frames.shape[1], device=frames.device) >= batch.frames[:, None]
            frames = frames.masked_fill(beyond[..., None], 0)
        text = self.llm.get_input_embeddings()(batch.input_ids)
        audio = self.projector(frames)[batch.audio_rows, batch.audio_tokens]
        return text.index_put((batch.audio_rows, batch.audio_columns), audio.to(text.dtype))

    def fill_cache(self, batch: AudioTextBatch) -> Any:
        """One pass that leaves the keys and values which generating the batch's rows would."""
        with self.llm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            return self.llm(inputs_embeds=self.embed(batch), use_cache=True)

    @torch.no_grad()
    def continue_row(self, batch: AudioTextBatch, stop_ids: list[int], max_new_tokens: int) -> list[int]:
        """Greedy tokens after a batch of one row."""
        embeddings = self.embed(batch)
        # Replacing the LLM's own defaults drops its sampling and penalties, which training never saw.
        self.llm.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        mask = torch.ones_like(batch.input_ids)
        return self.llm.generate(inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=max_new_tokens)[
            0
        ].tolist()
