"""Which examples make each step, and how a step is split."""

import random
from collections import Counter
from itertools import groupby, islice, pairwise

import numpy as np

from lowres.data.batching import MemoryBudget, SharedPrefix, split_step
from lowres.data.order import shuffled_steps


def test_every_example_comes_once_an_epoch_and_once_in_its_step():
    chance = random.Random(0)
    for _ in range(200):
        count, batch, ranks, micro = (chance.randint(1, top) for top in (60, 20, 8, 6))
        per_epoch = -(-count // batch)
        steps = list(islice(shuffled_steps([(count, count)], batch, chance.randrange(2**32)), 2 * per_epoch))
        for epoch in (steps[:per_epoch], steps[per_epoch:]):
            assert sorted(position for step in epoch for position in step) == list(range(count))
        shares = split_step([(chance.randint(1, 9),) for _ in steps[0]], ranks, micro, None)
        assert sorted(at for share in shares for part in share for at in part) == list(range(len(steps[0])))
        assert all(0 < len(part) <= micro for share in shares for part in share)


def test_no_micro_batch_is_over_the_budget_once_padded():
    chance = random.Random(0)
    grid = [[1, 10, 50], [1, 20]]
    costs = [audio * audio + audio * text + 5 * text for audio in grid[0] for text in grid[1]]
    for _ in range(200):
        budget = MemoryBudget(room_bytes=chance.randint(3_600, 20_000), grid=grid, example_bytes=costs)
        sizes = [(chance.choice([3, 8, chance.randint(1, 50)]), chance.randint(1, 20)) for _ in range(40)]
        shares = split_step(sizes, chance.randint(1, 4), 64, budget)
        assert sorted(at for share in shares for part in share for at in part) == list(range(40))
        for part in (part for share in shares for part in share):
            audio, text = (max(sizes[at][kind] for at in part) for kind in (0, 1))
            assert len(part) * (audio * audio + audio * text + 5 * text) <= budget.room_bytes
        loads = [sum(budget.cost(sizes[at]) for part in share for at in part) for share in shares]
        assert max(loads) - min(loads) <= max(map(budget.cost, sizes))


def test_a_packed_micro_batch_pays_for_each_clip_once():
    chance = random.Random(0)
    for _ in range(200):
        room, ranks = chance.randint(60, 300), chance.randint(1, 4)
        budget = MemoryBudget(room_bytes=room, grid=[[0, 50], [1, 9]], example_bytes=[1, 9, 51, 59], padded=False)
        clips = [chance.randint(1, 50) for _ in range(chance.randint(1, 12))]
        prefixes = [SharedPrefix(chance.randrange(len(clips)), (0, chance.randint(1, 9))) for _ in range(40)]
        shares = split_step([(clips[clip], text) for clip, (_, text) in prefixes], ranks, 64, budget, prefixes)

        def cost(part, clips=clips, prefixes=prefixes):
            return sum(clips[clip] for clip in {prefixes[at].family for at in part}) + sum(
                prefixes[at].rest[1] for at in part
            )

        assert sorted(at for share in shares for part in share for at in part) == list(range(40))
        assert all(shares), "a rank is idle"
        for share in shares:
            assert all(cost(part) <= room for part in share)
            assert all(cost([*part, following[0]]) >= room for part, following in pairwise(share))


def test_padded_micro_batches_are_of_like_lengths():
    def split(room):
        budget = MemoryBudget(room_bytes=room, grid=[[0, 100]], example_bytes=[0, 100])
        return split_step([(10,), (100,), (11,), (95,), (12,)], 1, 64, budget)

    assert split(500) == [[[1, 3], [4, 2, 0]]]
    assert split(10**6) == [[[1, 3, 4, 2, 0]]]  # where the padding is too little to be worth a pass


def test_grouped_steps_keep_each_group_together_and_their_size():
    chance = random.Random(0)
    for _ in range(100):
        groups = np.array([chance.randrange(9) for _ in range(chance.randint(30, 60))])
        batch = chance.randint(1, 20)
        per_epoch = -(-len(groups) // batch)
        steps = list(
            islice(shuffled_steps([(len(groups),) * 2], batch, chance.randrange(2**32), groups), 2 * per_epoch)
        )
        first, second = (np.concatenate(epoch) for epoch in (steps[:per_epoch], steps[per_epoch:]))
        assert sorted(first) == sorted(second) == list(range(len(groups)))
        assert list(first) != list(second)
        assert len(list(groupby(groups[first]))) == len(set(groups))
        assert {len(step) for step in steps[: per_epoch - 1]} == {batch}


def test_the_order_is_the_same_in_every_release():
    assert list(islice(shuffled_steps([(5, 5)], 3, seed=0), 4)) == [[2, 0, 3], [4, 1], [0, 1, 3], [2, 4]]


def test_weights_repeat_or_ration_a_file_and_any_step_is_found_without_the_earlier_ones():
    chance = random.Random(0)
    for _ in range(100):
        shares = [(rows := chance.randint(1, 20), chance.choice([rows, chance.randint(1, 50)])) for _ in range(3)]
        batch, seed, starts = (
            chance.randint(1, 9),
            chance.randrange(2**32),
            np.cumsum([0, *(rows for rows, _ in shares)]),
        )
        groups = np.array([chance.randrange(9) for _ in range(starts[-1])]) if chance.random() < 0.5 else None
        per_epoch = -(-sum(drawn for _, drawn in shares) // batch)
        steps = list(islice(shuffled_steps(shares, batch, seed, groups), 4 * per_epoch))
        for epochs in (1, 4):
            seen = Counter(position for step in steps[: epochs * per_epoch] for position in step)
            for start, (rows, drawn) in zip(starts, shares, strict=False):
                times = [seen[start + row] for row in range(rows)]
                assert sum(times) == epochs * drawn
                assert max(times) - min(times) <= 1
        done = chance.randrange(len(steps))
        assert list(islice(shuffled_steps(shares, batch, seed, groups, done), len(steps) - done)) == steps[done:]
