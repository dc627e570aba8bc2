"""Which examples make each step (the stage decides), and how a step is split (the hardware does)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowres.config.stage import Stage

# The lengths of an example that decide its cost, the weightiest first. Their meaning is the task's.
Sizes = tuple[int, ...]


def count_steps(stage: Stage, examples: int) -> int:
    return stage.max_steps or (stage.epochs or 1) * math.ceil(examples / stage.batch_size)


def shuffled_steps(examples: int, batch_size: int, seed: int) -> Iterator[list[int]]:
    """Each step's positions in the index, epoch after epoch. An epoch's last step may be smaller."""
    epoch = 0
    while True:
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        order = np.random.RandomState([seed, epoch]).permutation(examples)
        for start in range(0, examples, batch_size):
            yield order[start : start + batch_size].tolist()
        epoch += 1


def split_step(sizes: Sequence[Sizes], world_size: int, micro_batch_size: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as positions in `sizes`. A rank may have none.

    Dealing from the longest down evens out the ranks' work and keeps like lengths together, for less padding.
    """
    longest_first = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    shares = [longest_first[rank::world_size] for rank in range(world_size)]
    return [[share[at : at + micro_batch_size] for at in range(0, len(share), micro_batch_size)] for share in shares]
