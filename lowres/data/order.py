"""Which examples make each step. The stage decides, and the hardware has no say."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from lowres.config.stage import Stage
from lowres.data.index import Index


def count_steps(stage: Stage, examples: int) -> int:
    return stage.max_steps or (stage.epochs or 1) * math.ceil(examples / stage.batch_size)


def steps_of(stage: Stage, index: Index, done: int = 0) -> Iterator[list[int]]:
    """Each step's positions in the index, from after the first `done` to the end of the stage."""
    groups = index.numbered("audio") if stage.data.group_by_audio else None
    return islice(
        shuffled_steps(len(index), stage.batch_size, stage.seed, groups), done, count_steps(stage, len(index))
    )


def shuffled_steps(examples: int, batch_size: int, seed: int, groups: np.ndarray | None = None) -> Iterator[list[int]]:
    """Epoch after epoch; an epoch's last step may be smaller. With `groups`, it is they that are shuffled."""
    epoch = 0
    while True:
        # Unlike Generator, RandomState promises the same numbers in every NumPy release.
        random = np.random.RandomState([seed, epoch])
        order = random.permutation(examples)
        if groups is not None:
            order = order[random.permutation(groups.max() + 1)[groups[order]].argsort(kind="stable")]
        for start in range(0, examples, batch_size):
            yield order[start : start + batch_size].tolist()
        epoch += 1
