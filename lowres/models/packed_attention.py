"""Attention over packed rows, registered with transformers. With no `packing` it is the stock SDPA."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from lowres.models.packing import Block, Packing

NAME = "lowres_packed_sdpa"
_stock_attention = AttentionInterface()["sdpa"]


def packed_inputs(packing: Packing) -> dict[str, Any]:
    """The LLM's keyword arguments. It passes a 4-D mask on untouched, where it would build one of tokens x tokens."""
    unused_mask = packing.positions.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return {"packing": packing, "position_ids": packing.positions[None], "attention_mask": unused_mask}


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
    dropout = options.get("dropout", 0.0)
    settings = packing.positions, options.get("sliding_window"), dropout, options.get("scaling")
    # Kept for the backward pass, the masks and the copies of a shared stem would cost what sharing saved.
    again = partial(checkpoint, _attend, use_reentrant=False, preserve_rng_state=dropout > 0)
    results = [(_attend if block.causal else again)(query, key, value, block, *settings) for block in packing.blocks]
    result = results[0] if len(results) == 1 else torch.cat(results)
    return functional.embedding(packing.order, result).view(1, -1, query.shape[1], value.shape[-1]), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block: Block,
    positions: Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """A row for each of the block's queries."""
    heads = query.shape[1]
    slides = window is not None and block.keys.shape[1] > window
    mask = None
    if slides or not block.causal:
        queries, keys = block.queries[:, None, :, None], block.keys[:, None, None, :]
        mask = (keys <= queries) & (queries < block.ends[:, None, None, :])
        if window:
            mask &= positions[keys] > positions[queries] - window
    result = functional.scaled_dot_product_attention(
        _gathered(query, block.queries, heads),
        _gathered(key, block.keys, heads),
        _gathered(value, block.keys, heads),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
    )
    return result.transpose(1, 2).reshape(block.queries.numel(), -1)


def _gathered(states: Tensor, places: Tensor, heads: int) -> Tensor:
    """(1, heads, tokens, width) to (spans, heads, length, width)."""
    _, own_heads, tokens, width = states.shape
    # Unlike index_select's, the backward pass of `embedding` is deterministic on CUDA, and sums in fp32.
    rows = functional.embedding(places, states.transpose(1, 2).reshape(tokens, -1))
    # Only FlashAttention takes grouped heads. Given them, older cards and masks fall back to a quadratic kernel.
    repeated = rows.unflatten(2, (own_heads, 1, width)).expand(-1, -1, -1, heads // own_heads, -1)
    return repeated.flatten(2, 3).transpose(1, 2)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
