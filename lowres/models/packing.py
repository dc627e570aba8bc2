"""Rows laid end to end with no padding, and the beginnings that they share laid down once.

In sorted order the rows spell out a tree of tokens, depth first. A token attends to its ancestors, so each token's
result is what it would be in any of its rows alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Branches of one stem attend under one mask, whose cost grows with the square of their number, up to this many tokens.
_SPAN_TOKENS = 256
# Spans are padded to be attended together only while that adds at most an eighth.
_PADDING = 1.125


class Block(NamedTuple):
    """Spans of like length that one call of the attention kernel takes. Entries are places in the packed sequence."""

    queries: Tensor  # (spans, length), padded on the right
    keys: Tensor
    ends: Tensor  # for each key, the place after its last descendant; 0 for padding
    causal: bool  # each span is one whole row, so the kernel needs no mask


class Packing(NamedTuple):
    positions: Tensor  # of each token in its rows
    blocks: list[Block]
    order: Tensor  # where each token's result lies, when the blocks' results are laid end to end


@dataclass
class _Span:
    stem: np.ndarray  # the places of the earlier tokens that it attends to
    start: int
    stop: int
    causal: bool

    @property
    def keys(self) -> np.ndarray:
        return np.concatenate([self.stem, np.arange(self.start, self.stop)])

    @property
    def length(self) -> int:
        return len(self.stem) + self.stop - self.start


def pack(rows: Sequence[list[int]], opening: int, *, share: bool) -> tuple[list[int], list[np.ndarray], Packing]:
    """The tokens to compute, each row's places among them, and how they attend.

    Most rows begin with the same `opening` tokens.
    """
    tokens: list[int] = []
    places = [np.arange(0)] * len(rows)
    spans: list[_Span] = []
    previous: int | None = None
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        row, start = rows[number], len(tokens)
        stem = np.arange(0)
        if share and previous is not None:
            stem = places[previous][: _common_length(row, rows[previous])]
        tokens += row[len(stem) :]
        places[number], previous = np.concatenate([stem, np.arange(start, len(tokens))]), number
        is_branch = len(stem) > len(tokens) - start
        if is_branch and len(tokens) - spans[-1].start <= max(_SPAN_TOKENS, len(stem)):
            spans[-1].stop, spans[-1].causal = len(tokens), False
        elif len(tokens) > start:
            # Attending a short opening over again costs less than a mask does.
            spans.append(_Span(stem, start, len(tokens), causal=not is_branch and len(stem) <= opening))

    positions, ends = np.zeros((2, len(tokens)), dtype=np.int64)
    for row_places in places:
        positions[row_places] = np.arange(len(row_places))
        ends[row_places] = np.maximum(ends[row_places], row_places[-1] + 1)
    return tokens, places, _packing(spans, positions, ends)


def _common_length(these: list[int], those: list[int]) -> int:
    differing = (at for at, (this, that) in enumerate(zip(these, those, strict=False)) if this != that)
    return next(differing, min(len(these), len(those)))


def _packing(spans: list[_Span], positions: np.ndarray, ends: np.ndarray) -> Packing:
    blocks, order, offset = [], np.zeros_like(positions), 0
    for group in _grouped(spans, len(positions)):
        causal = group[0].causal
        keys = _padded([span.keys for span in group])
        queries = keys if causal else _padded([np.arange(span.start, span.stop) for span in group])
        for span in group:
            first = offset + (len(span.stem) if causal else 0)
            order[span.start : span.stop] = np.arange(first, first + span.stop - span.start)
            offset += queries.shape[1]
        real = np.arange(keys.shape[1]) < np.array([[span.length] for span in group])
        blocks.append(Block(torch.tensor(queries), torch.tensor(keys), torch.tensor(ends[keys] * real), causal))
    return Packing(torch.tensor(positions), blocks, torch.tensor(order))


def _grouped(spans: list[_Span], tokens: int) -> Iterator[list[_Span]]:
    """A block gathers no more keys than there are tokens, so memory follows the tokens however much is shared."""
    group: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.causal, span.length), reverse=True):
        if group and (
            span.causal != group[0].causal
            or span.length * _PADDING < group[0].length
            or (len(group) + 1) * group[0].length > tokens
        ):
            yield group
            group = []
        group.append(span)
    yield group


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    """Repeating the last token leaves no query with nothing to attend to."""
    longest = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(longest), len(row) - 1)] for row in rows])
