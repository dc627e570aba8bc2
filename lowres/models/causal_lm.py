"""The module around a causal LM: its loss on a packed or padded batch, and generation."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding
from transformers import GenerationConfig, LogitsProcessorList

from lowres.errors import LowresError
from lowres.models.batches import AudioTextBatch, Questions, TokenIds
from lowres.models.chunked_head import ChunkedHead
from lowres.models.last_layer import LastMlp
from lowres.models.llm import ANOTHER_LLM
from lowres.models.per_layer_embeddings import with_token_ids


class CausalLm(nn.Module):
    def __init__(self, llm: Any, *, sharded: bool, **parts: nn.Module | None) -> None:
        """`parts` are the modules that a subclass runs before the LLM."""
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.llm, self._sharded = llm, sharded
        self._last_mlp = LastMlp(llm) if isinstance(llm.get_output_embeddings(), ChunkedHead) else None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.llm.modules():
            if type(module).__name__ == "Gemma3nTextAltUp":
                module.training = False  # or it would overwrite its frozen weights, and bypass their adapters
        return self

    def forward(self, batch: AudioTextBatch | Questions | TokenIds) -> Tensor:
        """Return the summed loss; only target positions reach the head.

        For `Questions`, return the generated ids, and for `TokenIds`, all logits.
        """
        if isinstance(batch, TokenIds):
            self._use_full_last_mlp()
            return self.llm(input_ids=batch.input_ids, use_cache=False).logits
        if isinstance(batch, Questions):
            return self._answer(batch)

        def at_targets(hidden: Tensor) -> Tensor:
            return embedding(batch.target_places, hidden.flatten(0, 1))

        head = self.llm.get_output_embeddings()
        if self._last_mlp:
            self._last_mlp.places = batch.unique_target_places
            packed = batch.packing.llm_arguments() if batch.packing else {}
            hidden = self._run(self.llm.base_model, batch, use_cache=False, **packed).last_hidden_state
            return head(at_targets(hidden), batch.target_ids)
        # Selecting the targets in a hook keeps whatever this LLM does to its logits after the head.
        with head.register_forward_pre_hook(lambda _, inputs: at_targets(inputs[0])[None]):
            try:
                logits = self._run(self.llm, batch, use_cache=False).logits
            except (AssertionError, AttributeError, TypeError, ValueError) as error:  # as when it needs the ids
                problem = (
                    f"this `{self.llm.config.model_type}` LLM fails on embeddings in place of token ids: {error!r}"
                )
                raise LowresError(problem, key="model.llm", fix=ANOTHER_LLM) from error
        return cross_entropy(logits.squeeze(0).float(), batch.target_ids, reduction="sum")

    def _run(self, llm: nn.Module, batch: AudioTextBatch, **options: Any) -> Any:
        with with_token_ids(self.llm, batch.input_ids):
            return llm(inputs_embeds=self.embed(batch), **options)

    def embed(self, batch: AudioTextBatch) -> Tensor:
        return self.llm.get_input_embeddings()(batch.input_ids)

    def _use_full_last_mlp(self) -> None:
        if self._last_mlp:
            self._last_mlp.places = None

    def fill_kv_cache(self, batch: AudioTextBatch) -> Any:
        """Run one forward pass that fills the KV cache as generating the batch's rows would."""
        self._use_full_last_mlp()
        with self.llm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
            return self._run(self.llm, batch, use_cache=True)

    @torch.no_grad()
    def _answer(self, questions: Questions) -> Tensor:
        """Generate greedily, by beam search or by a sampler. A row that has ended is padded with a stop token."""
        self._use_full_last_mlp()
        stop_ids = questions.stop_ids
        # Generating needs the padding on the left.
        embeddings, ids = (
            torch.stack([row.roll(len(row) - length, 0) for row, length in zip(rows, questions.lengths, strict=True)])
            for rows in (self.embed(questions.rows), questions.rows.input_ids)
        )
        mask = torch.tensor(
            [[at >= embeddings.shape[1] - length for at in range(embeddings.shape[1])] for length in questions.lengths],
            device=embeddings.device,
        )
        # Replacing the LLM's own defaults drops its sampling and penalties, which training never saw.
        self.llm.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
        with with_token_ids(self.llm, ids):
            return self.llm.generate(
                inputs_embeds=embeddings,
                attention_mask=mask.long(),
                max_new_tokens=max(questions.limits),
                num_beams=questions.beams,
                logits_processor=LogitsProcessorList(filter(None, [questions.sampler])),
                synced_gpus=self._sharded and torch.distributed.get_world_size() > 1,
            )
