"""Lay rows end to end, with the beginnings that they share laid down once.

In sorted order the rows spell out a tree of tokens, depth first. A token attends to its ancestors, so each token's
result is what it would be in any of its rows alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Branch(NamedTuple):
    """What one row adds to the tree. Entries are places in the packed sequence."""

    stem: np.ndarray  # the row's first tokens, which an earlier row has laid down
    start: int
    stop: int

    @property
    def places(self) -> np.ndarray:
        return np.concatenate([self.stem, np.arange(self.start, self.stop)])

    @property
    def length(self) -> int:
        return len(self.stem) + self.stop - self.start


class PackedRows(NamedTuple):
    tokens: list[int]
    places: list[np.ndarray]  # of each row's tokens, in the order in which the rows were given
    branches: list[Branch]  # in packed order; a row that repeats another has none
    positions: np.ndarray  # of each token in its rows


def pack(rows: Sequence[list[int]], *, share: bool) -> PackedRows:
    tokens: list[int] = []
    places = [np.arange(0)] * len(rows)
    branches: list[Branch] = []
    previous: int | None = None
    for number in sorted(range(len(rows)), key=rows.__getitem__):
        row, start = rows[number], len(tokens)
        stem = np.arange(0)
        if share and previous is not None:
            stem = places[previous][: _common_length(row, rows[previous])]
        tokens += row[len(stem) :]
        branch = Branch(stem, start, len(tokens))
        places[number], previous = branch.places, number
        if len(tokens) > start:
            branches.append(branch)
    positions = np.concatenate([np.arange(len(branch.stem), branch.length) for branch in branches])
    return PackedRows(tokens, places, branches, positions)


def _common_length(these: list[int], those: list[int]) -> int:
    differing = (at for at, (this, that) in enumerate(zip(these, those, strict=False)) if this != that)
    return next(differing, min(len(these), len(those)))
