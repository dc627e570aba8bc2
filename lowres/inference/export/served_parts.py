"""A composed model as stock modules with the run's tensors merged in, which the exports for servers are made from."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lowres.inference.export.stock_weights import merge_into, merge_weights
from lowres.models.model_builder import ModelBuilder
from lowres.run.folder import ModelRecord


class ServedParts(NamedTuple):
    encoder: Any  # transformers' WhisperEncoder, in fp32
    projector: dict[str, Tensor]
    llm: Any

    @classmethod
    def of(
        cls,
        builder: ModelBuilder,
        record: ModelRecord,
        tensors: dict[str, Tensor],
        dtype: torch.dtype | Literal["auto"],
    ) -> "ServedParts":
        """Load the LLM in `dtype`, so that its adapters are rounded only once."""

        def under(prefix: str) -> dict[str, Tensor]:
            return {name: value for name, value in tensors.items() if name.startswith(prefix)}

        encoder = builder.encoder.build(torch.float32, weights=True)
        merge_weights(encoder, under("encoder."), record, lambda name: name.removeprefix("encoder."))
        llm = builder.llm.load_whole(dtype)
        merge_into(llm, under("llm."), record, lambda name: name.removeprefix("llm."), builder.new_tokens.ids)
        # A projector that no stage trained is not saved, but drawn from the seed.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(record.learnt.get("seed", 0))
            projector = builder.family.projector(llm.config.hidden_size, weights=True)
        merge_weights(projector, under("projector."), record, lambda name: name.removeprefix("projector."))
        return cls(encoder.stock, projector.state_dict(), llm)
