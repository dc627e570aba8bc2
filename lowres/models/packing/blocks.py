"""Attention over packed rows with torch's SDPA, for any device. Rows of similar length are padded into a block."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lowres.models.packing.rows import Branch, PackedRows

# Branches with one prefix share a mask, up to this many tokens. Its cost grows with the square of their number.
_SPAN_TOKENS = 256
# Spans are padded into one block only while the padding adds at most an eighth.
_MAX_PADDING = 1.125


class _Span(NamedTuple):
    tokens: Branch  # one branch, or several that follow each other
    causal: bool  # attention runs on it as one whole row, so the kernel needs no mask


class MaskedBlock(NamedTuple):
    """Spans of similar length that need a mask. Entries are indices into the packed sequence."""

    queries: Tensor  # (spans, length), padded on the right
    keys: Tensor
    ends: Tensor  # for each key, the place after its last descendant; 0 for padding


class BlockAttention(NamedTuple):
    causal_places: Tensor  # concatenated for all the blocks that need no mask, so that one gather is enough
    causal_shapes: list[tuple[int, int]]  # the number of rows and the length of each such block
    masked: list[MaskedBlock]
    order: Tensor  # the index of each token's result in the concatenated results of the blocks
    positions: Tensor

    @classmethod
    def of(cls, packed: PackedRows, opening: int) -> "BlockAttention":
        order, ends = np.zeros((2, len(packed.tokens)), dtype=np.int64)
        for branch in packed.branches:
            ends[branch.places] = branch.stop
        causal, masked, offset = [], [], 0
        for spans, is_causal in _blocks(_spans(packed.branches, opening), len(packed.tokens)):
            keys = _padded([span.places for span in spans])
            queries = keys if is_causal else _padded([np.arange(span.start, span.stop) for span in spans])
            for span in spans:
                first = offset + (len(span.prefix) if is_causal else 0)
                order[span.start : span.stop] = np.arange(first, first + span.stop - span.start)
                offset += queries.shape[1]
            if is_causal:
                causal.append(keys)
                continue
            real = np.arange(keys.shape[1]) < np.array([[span.length] for span in spans])
            masked.append(MaskedBlock(*map(torch.tensor, (queries, keys, ends[keys] * real))))
        places = torch.tensor(np.concatenate([np.arange(0), *causal], axis=None))
        shapes = [(len(block), block.shape[1]) for block in causal]
        return cls(places, shapes, masked, torch.tensor(order), torch.tensor(packed.positions))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float, scale: float | None
    ) -> Tensor:
        """Run attention. The inputs and the result are (tokens, heads, width)."""
        results = list(self._attend_causally(query, key, value, window, dropout, scale)) if self.causal_shapes else []
        # Masked blocks are recomputed: keeping their masks and copies of the prefix would cost what sharing saved.
        masked = partial(checkpoint, _attend_masked, use_reentrant=False, preserve_rng_state=dropout > 0)
        results += [masked(query, key, value, block, self.positions, window, dropout, scale) for block in self.masked]
        result = results[0] if len(results) == 1 else torch.cat(results)
        return functional.embedding(self.order, result).view(len(query), -1, value.shape[-1])

    def _attend_causally(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, dropout: float, scale: float | None
    ) -> Iterator[Tensor]:
        sizes = [rows * length for rows, length in self.causal_shapes]
        gathered = [_gathered(states, self.causal_places, query.shape[1]) for states in (query, key, value)]
        blocks = zip(*(states.split(sizes) if len(sizes) > 1 else [states] for states in gathered), strict=True)
        longest, band = self.causal_shapes[0][1], None
        if window and longest > window:
            band = query.new_ones(longest, longest, dtype=torch.bool).tril().triu(1 - window)
        for (rows, length), block in zip(self.causal_shapes, blocks, strict=True):
            mask = band[:length, :length] if band is not None and window and length > window else None
            yield _sdpa([states.unflatten(0, (rows, length)) for states in block], mask, dropout, scale)


def _attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block: MaskedBlock,
    positions: Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    queries, keys = block.queries[:, None, :, None], block.keys[:, None, None, :]
    mask = (keys <= queries) & (queries < block.ends[:, None, None, :])
    if window:
        mask &= positions[keys] > positions[queries] - window
    pairs = (query, block.queries), (key, block.keys), (value, block.keys)
    return _sdpa([_gathered(states, places, query.shape[1]) for states, places in pairs], mask, dropout, scale)


def _sdpa(inputs: list[Tensor], mask: Tensor | None, dropout: float, scale: float | None) -> Tensor:
    """Run SDPA on (spans, length, heads, width), and return a row for each query. With no mask it is causal."""
    query, key, value = (states.transpose(1, 2) for states in inputs)
    result = functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, scale=scale
    )
    return result.transpose(1, 2).flatten(2).flatten(0, 1)


def _gathered(states: Tensor, places: Tensor, heads: int) -> Tensor:
    """Gather from (tokens, given heads, width) and repeat grouped heads, to give (*places.shape, heads, width)."""
    _, given_heads, width = states.shape
    # Unlike index_select's, the backward pass of `embedding` is deterministic on CUDA, and sums in fp32.
    rows = functional.embedding(places, states.flatten(1)).unflatten(-1, (given_heads, 1, width))
    # Only FlashAttention takes grouped heads. With them, older GPUs and masked calls fall back to a quadratic kernel.
    return rows.expand(*places.shape, given_heads, heads // given_heads, width).flatten(-3, -2)


def _spans(branches: list[Branch], opening: int) -> list[_Span]:
    spans: list[_Span] = []
    for branch in branches:
        mostly_shared = len(branch.prefix) > branch.stop - branch.start
        if mostly_shared and branch.stop - spans[-1].tokens.start <= max(_SPAN_TOKENS, len(branch.prefix)):
            spans[-1] = _Span(spans[-1].tokens._replace(stop=branch.stop), causal=False)
        else:
            # Repeating attention over a short prefix costs less than a mask does.
            spans.append(_Span(branch, causal=not mostly_shared and len(branch.prefix) <= opening))
    return spans


def _blocks(spans: list[_Span], tokens: int) -> Iterator[tuple[list[Branch], bool]]:
    """Group spans into blocks, and yield each with whether it is causal. Causal ones come first, longest first.

    A block gathers no more keys than there are tokens, so memory is linear in the tokens however much is shared.
    """
    for causal in (True, False):
        block: list[Branch] = []
        for span in sorted((it.tokens for it in spans if it.causal == causal), key=lambda it: -it.length):
            if block and (span.length * _MAX_PADDING < block[0].length or (len(block) + 1) * block[0].length > tokens):
                yield block, causal
                block = []
            block.append(span)
        if block:
            yield block, causal


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Pad rows to one length by repeating the last token, so that every query has a key to attend to."""
    longest = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(longest), len(row) - 1)] for row in rows])
