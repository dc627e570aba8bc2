"""Choose the examples of each step. The order depends only on the stage, never on the hardware."""

import math
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, count, islice

import numpy as np

from lowres.config.stage import Stage
from lowres.data.index import Example, Index

# For each data file: its number of examples, and how many are drawn from it in an epoch.
Shares = Sequence[tuple[int, int]]


def shares_of(index: Index) -> Shares:
    """Return each data file's number of examples, and how many its weight draws in an epoch."""
    files = list(zip(index.lengths, index.parts, strict=True))[: len(index.parts) // index.copies]
    return [(rows, rows and max(1, round(rows * part.weight))) for rows, part in files]


def epoch_length(index: Index) -> int:
    return sum(drawn for _, drawn in shares_of(index))


def count_steps(stage: Stage, examples: int) -> int:
    return stage.max_steps or min((stage.epochs or 1) * math.ceil(examples / stage.batch_size), sys.maxsize)


def steps_of(stage: Stage, index: Index, done: int = 0) -> Iterator[list[int]]:
    """Yield each step's positions in the index, to the end of the stage, skipping the first `done` steps."""
    groups = index.groups[: len(index) // index.copies] if stage.data.group_by_audio else None
    steps = shuffled_steps(shares_of(index), stage.batch_size, stage.seed, groups, done)
    if index.copies > 1:
        steps = _at_speeds(steps, stage, index, done)
    return islice(steps, max(0, count_steps(stage, epoch_length(index)) - done))


def epoch_at(step: int, stage: Stage, index: Index) -> int:
    """Return the epoch, counted from 0, of a step that is counted from 1."""
    return (step - 1) // math.ceil(epoch_length(index) / stage.batch_size)


def _at_speeds(steps: Iterator[list[int]], stage: Stage, index: Index, done: int) -> Iterator[list[int]]:
    """Take each row from one of the index's copies. A clip starts at a random speed, and has the next in each epoch."""
    rows = len(index) // index.copies
    first = np.random.RandomState([stage.seed, 0, 2]).randint(index.copies, size=rows)[index.groups[:rows]]
    for number, positions in enumerate(steps, done + 1):
        yield (positions + rows * ((first[positions] + epoch_at(number, stage, index)) % index.copies)).tolist()


def uses_all(stage: Stage, index: Index) -> bool:
    """Whether the stage has enough steps for every example in the index."""
    return count_steps(stage, epoch_length(index)) * stage.batch_size >= len(index)


def examples_used(stage: Stage, train: Index, *evaluated: Index) -> Iterator[Example]:
    """Yield one example of each group that the stage trains or is evaluated on."""
    used = None if uses_all(stage, train) else np.fromiter(chain.from_iterable(steps_of(stage, train)), np.int64)
    yield from train.one_of_each_group(used)
    for index in evaluated:
        yield from index.one_of_each_group()


def shuffled_steps(
    shares: Shares, batch_size: int, seed: int, groups: np.ndarray | None = None, done: int = 0
) -> Iterator[list[int]]:
    """Yield shuffled steps forever; an epoch's last may be smaller. With `groups`, whole groups are shuffled."""
    length = sum(drawn for _, drawn in shares)
    first_epoch, done = divmod(done, math.ceil(length / batch_size))
    for epoch in count(first_epoch):
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        random = np.random.RandomState([seed, epoch])
        order = _epoch_positions(shares, seed, epoch)
        random.shuffle(order)
        if groups is not None:
            # Sorting (group's rank, position) packed in one integer is several times faster than a stable argsort.
            keys = (random.permutation(groups.max() + 1) * length)[groups[order]]
            keys += np.arange(length, dtype=np.uint32)
            keys.sort()
        for start in range(done * batch_size, length, batch_size):
            step = slice(start, start + batch_size)
            yield order[step if groups is None else keys[step] % length].tolist()
        done = 0


def _epoch_positions(shares: Shares, seed: int, epoch: int) -> np.ndarray:
    """Return the positions of an epoch's examples, before they are shuffled.

    A weighted file cycles through one permutation across epochs, so no row repeats before all have been used.
    """
    pieces: list[np.ndarray] = []
    starts = accumulate((rows for rows, _ in shares), initial=0)
    for number, (start, (rows, drawn)) in enumerate(zip(starts, shares, strict=False)):
        if drawn == rows:
            pieces.append(np.arange(start, start + rows, dtype=np.uint32))
        else:
            shuffled = np.random.RandomState([seed, number, 1]).permutation(rows)
            pieces.append(start + shuffled[np.arange(epoch * drawn, (epoch + 1) * drawn) % rows])
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
