"""The composed model: a frozen encoder, a projector and a causal LM."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding
from transformers import GenerationConfig

from lowres.models.batches import AudioTextBatch, Clips, end_to_end
from lowres.models.chunked_head import ChunkedHead
from lowres.models.last_layer import LastMlp
from lowres.models.packed_attention import packed_inputs
from lowres.models.projectors.base import Projector


class ComposedModel(nn.Module):
    def __init__(self, encoder: nn.Module | None, projector: Projector, llm: Any) -> None:
        """With no `encoder`, batches bring its frames."""
        super().__init__()
        self.encoder = encoder
        self.projector = projector
        self.llm = llm
        self._last_mlp = LastMlp(llm) if isinstance(llm.get_output_embeddings(), ChunkedHead) else None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder:
            self.encoder.eval()  # no dropout or masking in a frozen encoder
        return self

    def forward(self, batch: AudioTextBatch) -> Tensor:
        """The loss, summed over the targets. Only they reach the head."""

        def at_targets(hidden: Tensor) -> Tensor:
            return embedding(batch.target_places, hidden.flatten(0, 1))

        head = self.llm.get_output_embeddings()
        if self._last_mlp:
            self._last_mlp.places = batch.predicting
            packed = packed_inputs(batch.packing) if batch.packing else {}
            hidden = self.llm.base_model(inputs_embeds=self.embed(batch), use_cache=False, **packed).last_hidden_state
            return head(at_targets(hidden), batch.target_ids)
        # A hook leaves in place whatever this LLM does to its logits afterwards.
        with head.register_forward_pre_hook(lambda _, inputs: at_targets(inputs[0])[None]):
            logits = self.llm(inputs_embeds=self.embed(batch), use_cache=False).logits
        return cross_entropy(logits.squeeze(0).float(), batch.target_ids, reduction="sum")

    def embed(self, batch: AudioTextBatch) -> Tensor:
        audio = embedding(batch.audio_tokens, self.projector(self._frames(batch.clips)[None])[0])
        text = self.llm.get_input_embeddings()(batch.input_ids)
        return text.flatten(0, 1).index_put((batch.audio_places,), audio.to(text.dtype)).view_as(text)

    @torch.no_grad()
    def _frames(self, clips: Clips) -> Tensor:
        if self.encoder is None:
            return clips.values
        encoded = self.encoder(clips.values, clips.samples)
        frames = [row[:count] for row, count in zip(encoded, clips.frames, strict=True)]
        return end_to_end(frames, self.projector.window)

    def _everywhere(self) -> None:
        if self._last_mlp:
            self._last_mlp.places = None

    def fill_cache(self, batch: AudioTextBatch) -> Any:
        """One pass that leaves the keys and values which generating the batch's rows would."""
        self._everywhere()
        with self.llm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            return self.llm(inputs_embeds=self.embed(batch), use_cache=True)

    @torch.no_grad()
    def continue_row(self, batch: AudioTextBatch, stop_ids: list[int], max_new_tokens: int) -> list[int]:
        """Greedy tokens after a batch of one row."""
        self._everywhere()
        embeddings = self.embed(batch)
        # Replacing the LLM's own defaults drops its sampling and penalties, which training never saw.
        self.llm.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        mask = torch.ones_like(batch.input_ids)
        return self.llm.generate(inputs_embeds=embeddings, attention_mask=mask, max_new_tokens=max_new_tokens)[
            0
        ].tolist()
