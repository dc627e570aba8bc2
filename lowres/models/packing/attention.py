"""Attention over packed rows, registered with transformers. With no `packing` it is the stock SDPA."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lowres.models.packing.blocks import BlockAttention
from lowres.models.packing.rows import PackedRows
from lowres.models.packing.varlen import VarlenAttention

NAME = "lowres_packed_sdpa"
_stock_attention = AttentionInterface()["sdpa"]


@dataclass(frozen=True)
class Packing:
    """The attention layout of a packed row. It is not a tuple, since torch.compile would inspect one and recompile."""

    positions: Tensor  # each token's position within its original row
    attention: VarlenAttention | BlockAttention

    @classmethod
    def of(cls, packed: PackedRows, opening: int, *, varlen: bool) -> "Packing":
        """Plan attention for the packed rows, most of which share a prefix of `opening` tokens."""
        return cls(torch.tensor(packed.positions), (VarlenAttention if varlen else BlockAttention).of(packed, opening))

    def llm_arguments(self) -> dict[str, Any]:
        """Return the LLM's keyword arguments. The dummy 4-D mask stops it from building one of tokens x tokens."""
        unused_mask = self.positions.new_ones((1, 1, 1, 1), dtype=torch.bool)
        return {"packing": self, "position_ids": self.positions[None], "attention_mask": unused_mask}


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        return _stock_attention(module, query, key, value, attention_mask, **options)
    # `squeeze` is used because indexing the one row would make the backward pass copy each gradient.
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    settings = options.get("sliding_window"), options.get("dropout", 0.0), options.get("scaling")
    return packing.attention.attend(query, key, value, *settings)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
