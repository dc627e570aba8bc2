"""Which examples make each step (the stage decides), and how a step is split (the hardware does)."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from lowres.config.schema import Schema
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


class MemoryBudget(Schema):
    """The room for a micro-batch, and what one example takes of it, padded to given sizes.

    The cost is known on a grid of sizes. Between its points it is interpolated, which can only overstate it: memory
    is convex in each size.
    """

    room_bytes: int
    grid: list[list[int]]  # the points along each size
    example_bytes: list[float]  # at each combination of points, the last size varying fastest

    def cost(self, sizes: Sizes) -> float:
        values = self.example_bytes
        for points, size in zip(self.grid, sizes, strict=True):
            stride = len(values) // len(points)
            if len(points) > 1:
                low = min(max(bisect_right(points, size) - 1, 0), len(points) - 2)
                weight = (size - points[low]) / (points[low + 1] - points[low])
                below, above = (
                    values[low * stride : (low + 1) * stride],
                    values[(low + 1) * stride : (low + 2) * stride],
                )
                values = [start + weight * (end - start) for start, end in zip(below, above, strict=True)]
        return max(values[0], 1.0)

    def examples_that_fit(self, sizes: Sizes) -> int:
        """At least one: the planner has checked that the largest example fits alone."""
        return max(1, int(self.room_bytes / self.cost(sizes)))


def split_step(
    sizes: Sequence[Sizes], world_size: int, micro_batch_size: int, budget: MemoryBudget | None
) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as positions in `sizes`. A rank may have none.

    Going from the costliest example down evens out the ranks, and keeps like lengths together, for less padding.
    """
    costs = [budget.cost(example) if budget else 1.0 for example in sizes]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    for position in sorted(range(len(sizes)), key=lambda at: (costs[at], sizes[at]), reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(position)
        loads[rank] += costs[position]
    return [list(_packed(share, sizes, micro_batch_size, budget)) for share in shares]


def _packed(share: list[int], sizes: Sequence[Sizes], most: int, budget: MemoryBudget | None) -> Iterator[list[int]]:
    batch: list[int] = []
    padded: Sizes = ()
    for position in share:
        grown = tuple(map(max, padded, sizes[position])) if batch else sizes[position]
        if len(batch) == most or (budget and len(batch) >= budget.examples_that_fit(grown)):
            yield batch
            batch, grown = [], sizes[position]
        batch.append(position)
        padded = grown
    if batch:
        yield batch
