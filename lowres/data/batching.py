"""Split a step's examples over the ranks, and into micro-batches."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from lowres.config.schema import Schema

# The lengths of an example that decide its cost, the most important first. The task defines their meaning.
Sizes = tuple[int, ...]

# Padding may add these fractions of a micro-batch's cost and of the budget. Beyond that, another pass is cheaper.
_PADDING_OF_BATCH = 0.25
_PADDING_OF_ROOM = 0.05


class SharedPrefix(NamedTuple):
    """An example's prefix. Examples with the same `family` share it, and a micro-batch computes it only once."""

    family: Hashable
    rest: Sizes  # the example's sizes without the prefix


class MemoryBudget(Schema):
    """The memory available to a micro-batch, and how much of it one example of given sizes takes.

    The cost is known on a grid of sizes, and interpolated between its points. This can only overestimate it, because
    memory is convex in each size.
    """

    room_bytes: int
    grid: list[list[int]]  # the points along each size
    example_bytes: list[float]  # at each combination of points, the last size varying fastest
    padded: bool = True  # every example of a micro-batch costs as much as its largest sizes

    def cost(self, sizes: Sizes) -> float:
        values = self.example_bytes
        for points, size in zip(self.grid, sizes, strict=True):
            stride = len(values) // len(points)
            if len(points) > 1:
                low = min(max(bisect_right(points, size) - 1, 0), len(points) - 2)
                weight = (size - points[low]) / (points[low + 1] - points[low])
                below = values[low * stride : (low + 1) * stride]
                above = values[(low + 1) * stride : (low + 2) * stride]
                values = [start + weight * (end - start) for start, end in zip(below, above, strict=True)]
        return max(values[0], 1.0)

    def examples_that_fit(self, sizes: Sizes) -> int:
        """Return how many examples of these sizes fit. At least 1: the planner checked that the largest fits alone."""
        return max(1, int(self.room_bytes / self.cost(sizes)))


class Limits(NamedTuple):
    """The limits on a micro-batch: the most examples that it may hold, and its memory budget."""

    max_examples: int
    budget: MemoryBudget | None

    def reduced(self, sizes: Sequence[Sizes], prefixes: Sequence[SharedPrefix] | None, share: float) -> "Limits":
        """Return lower limits, which allow only this `share` of a micro-batch that ran out of memory."""
        if len(sizes) <= 1:
            return self
        if self.budget is None:
            return Limits(max(1, int(len(sizes) * share)), None)
        cost = min(_Costs(sizes, prefixes, self.budget).total(list(range(len(sizes)))), self.budget.room_bytes)
        return Limits(self.max_examples, self.budget.changed(room_bytes=int(cost * share)))


def split_step(
    sizes: Sequence[Sizes],
    world_size: int,
    micro_batch_size: int,
    budget: MemoryBudget | None,
    prefixes: Sequence[SharedPrefix] | None = None,
) -> list[list[list[int]]]:
    """Return each rank's micro-batches, as positions in `sizes`. A rank may have none.

    Families are assigned costliest first. This balances the ranks, and keeps similar lengths together for less padding.
    """
    costs = _Costs(sizes, prefixes, budget)
    families: dict[Hashable, list[int]] = {}
    for position, shared_prefix in enumerate(costs.prefixes):
        families.setdefault(shared_prefix.family, []).append(position)
    per_rank = -(-len(sizes) // world_size)
    pieces = [family[at : at + per_rank] for family in families.values() for at in range(0, len(family), per_rank)]
    shares: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0.0] * world_size
    for piece in sorted(pieces, key=lambda piece: (costs.unpadded(piece), sizes[piece[0]]), reverse=True):
        rank = loads.index(min(loads))
        shares[rank] += piece
        loads[rank] += costs.unpadded(piece)
    return [list(_fill_micro_batches(share, micro_batch_size, costs)) for share in shares]


class _Costs:
    """The memory cost of any subset of a step's examples. Without a budget, each example costs 1."""

    def __init__(
        self, sizes: Sequence[Sizes], prefixes: Sequence[SharedPrefix] | None, budget: MemoryBudget | None
    ) -> None:
        self.prefixes = prefixes = prefixes or [SharedPrefix(position, it) for position, it in enumerate(sizes)]
        self._sizes = sizes
        self._budget = budget
        self._whole = [budget.cost(it) if budget else 1.0 for it in sizes]
        additive = budget and not budget.padded
        self._rest = [budget.cost(prefix.rest) for prefix in prefixes] if budget and additive else self._whole

    def unpadded(self, batch: list[int]) -> float:
        firsts = {self.prefixes[position].family: position for position in batch}.values()
        return sum(self._rest[at] for at in batch) + sum(self._whole[at] - self._rest[at] for at in firsts)

    def total(self, batch: list[int]) -> float:
        if self._budget is None or not self._budget.padded:
            return self.unpadded(batch)
        largest = tuple(map(max, zip(*(self._sizes[position] for position in batch), strict=True)))
        return len(batch) * self._budget.cost(largest)

    def fits(self, batch: list[int]) -> bool:
        if self._budget is None:
            return True
        room = self._budget.room_bytes
        return self.total(batch) <= min(room, (1 + _PADDING_OF_BATCH) * self.unpadded(batch) + _PADDING_OF_ROOM * room)


def _fill_micro_batches(share: list[int], most: int, costs: _Costs) -> Iterator[list[int]]:
    """Split one rank's examples into micro-batches, in order, filling each up to the limits."""
    batch: list[int] = []
    for position in share:
        if batch and (len(batch) == most or not costs.fits([*batch, position])):
            yield batch
            batch = []
        batch.append(position)
    if batch:
        yield batch
