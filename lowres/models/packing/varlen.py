"""Attention over packed rows with FlashAttention's variable-length kernel, which needs no padding and no mask.

Each row is one of the kernel's sequences. Its queries are the tokens that it adds, which are already contiguous, and
its keys are all of its tokens. The kernel aligns a sequence's last query with its last key.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from lowres.models.packing.rows import Branch, PackedRows

# The memory plan counts a key for each token, and a copy of the opening for each row. As multiples of that count,
# these limit the keys that one call gathers, and the keys that are kept for the backward pass without recomputation.
_MAX_GATHERED = 2
_MAX_KEPT = 1.125
# The older torch of many GPU images has no `enable_gqa`, and accepts grouped heads without it.
_GROUPED_HEADS: dict[str, Any] = dict.fromkeys({"enable_gqa"} & inspect.signature(varlen_attn).parameters.keys(), True)


def takes_head_width(width: int) -> bool:
    """Whether the kernel supports this head width. Between 192 and 256, some GPUs have no backward kernel."""
    return width % 8 == 0 and (width <= 192 or width == 256)


class Call(NamedTuple):
    """The rows that one call of the kernel takes."""

    query_count: int
    keys: Tensor | None  # indices into the packed sequence; None if no token is shared, so nothing is gathered
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int


class VarlenAttention(NamedTuple):
    calls: list[Call]  # one, unless the rows share most of their tokens
    recomputed: bool  # whether the backward pass recomputes attention instead of keeping the gathered keys

    @classmethod
    def of(cls, packed: PackedRows, opening: int) -> "VarlenAttention":
        branches = packed.branches
        planned = len(packed.tokens) + sum(min(len(branch.prefix), opening) for branch in branches)
        gathered = sum(branch.length for branch in branches)
        calls = [_call(group, gathered > len(packed.tokens)) for group in _grouped(branches, _MAX_GATHERED * planned)]
        return cls(calls, gathered > _MAX_KEPT * planned)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float, scale: float | None
    ) -> Tensor:
        """Run attention. The inputs and the result are (tokens, heads, width)."""
        assert not dropout
        device = query.device.type
        if torch.is_autocast_enabled(device):  # autocast does not cover this kernel
            query, key, value = (states.to(torch.get_autocast_dtype(device)) for states in (query, key, value))
        attend = partial(_attend, window=window, scale=scale)
        if self.recomputed:
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        if len(self.calls) == 1:
            return attend(query, key, value, self.calls[0])
        queries = query.split([call.query_count for call in self.calls])
        return torch.cat([attend(part, key, value, call) for part, call in zip(queries, self.calls, strict=True)])


def _grouped(branches: list[Branch], max_keys: int) -> Iterator[list[Branch]]:
    group: list[Branch] = []
    keys = 0
    for branch in branches:
        if keys + branch.length > max_keys:
            yield group
            group, keys = [], 0
        group.append(branch)
        keys += branch.length
    yield group


def _call(branches: list[Branch], gathers: bool) -> Call:
    queries, keys = [branch.stop - branch.start for branch in branches], [branch.length for branch in branches]
    query_starts, key_starts = (torch.tensor(np.cumsum([0, *counts]), dtype=torch.int32) for counts in (queries, keys))
    places = torch.tensor(np.concatenate([branch.places for branch in branches])) if gathers else None
    return Call(sum(queries), places, query_starts, key_starts, max(queries), max(keys))


def _attend(query: Tensor, key: Tensor, value: Tensor, call: Call, window: int | None, scale: float | None) -> Tensor:
    if call.keys is not None:
        # Unlike index_select's, the backward pass of `embedding` is deterministic on CUDA, and sums in fp32.
        key, value = (embedding(call.keys, states.flatten(1)).view(-1, *states.shape[1:]) for states in (key, value))
    lengths = call.query_starts, call.key_starts, call.longest_query, call.longest_key
    result = varlen_attn(
        query, key, value, *lengths, scale=scale, window_size=(window - 1 if window else -1, 0), **_GROUPED_HEADS
    )
    assert isinstance(result, Tensor)
    return result
