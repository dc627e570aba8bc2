"""Concatenate rows into one sequence, in which each shared prefix appears only once.

The sorted rows form a prefix tree of tokens, which is stored depth first. A token attends to its ancestors, so its
result is the same as in any of its rows alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Branch(NamedTuple):
    """The tokens that one row adds to the tree. Entries are indices into the packed sequence."""

    prefix: np.ndarray  # the row's first tokens, which it shares with an earlier row
    start: int
    stop: int

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.start, self.stop)])

    @property
    def length(self) -> int:
        return len(self.prefix) + self.stop - self.start


class PackedRows(NamedTuple):
    tokens: list[int]
    places: list[np.ndarray]  # the indices of each row's tokens, in the order in which the rows were given
    branches: list[Branch]  # in packed order; a row that repeats another has none
    positions: np.ndarray  # each token's position within its original row


def pack(rows: Sequence[list[int]], *, share: bool) -> PackedRows:
    tokens: list[int] = []
    places = [np.arange(0)] * len(rows)
    branches: list[Branch] = []
    previous: int | None = None
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        row, start = rows[number], len(tokens)
        prefix = np.arange(0)
        if share and previous is not None:
            prefix = places[previous][: _common_prefix_length(row, rows[previous])]
        tokens += row[len(prefix) :]
        branch = Branch(prefix, start, len(tokens))
        places[number], previous = branch.places, number
        if len(tokens) > start:
            branches.append(branch)
    positions = np.concatenate([np.arange(len(branch.prefix), branch.length) for branch in branches])
    return PackedRows(tokens, places, branches, positions)


def _common_prefix_length(these: list[int], those: list[int]) -> int:
    differing = (at for at, (this, that) in enumerate(zip(these, those, strict=False)) if this != that)
    return next(differing, min(len(these), len(those)))
