"""Refuse a workload that is too large to plan, before tracing it uses up the host's memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowres.config.limits import MAX_EPOCH, MAX_TRACED_EXAMPLES, MAX_TRACED_SECONDS, MAX_TRACED_TOKENS
from lowres.config.profile import Profile
from lowres.data.batching import Sizes
from lowres.errors import LowresError
from lowres.plan.workload import Workload
from lowres.tasks.protocol import TaskProtocol

_LENGTHS = {"data.max_tokens": (MAX_TRACED_TOKENS, "tokens"), "data.max_seconds": (MAX_TRACED_SECONDS, "seconds")}


def require_plannable(task: TaskProtocol[Any], profile: Profile, workload: Workload) -> None:
    if (workload.epoch or 0) > MAX_EPOCH:
        problem = f"an epoch has {workload.epoch:,} examples, which is over the limit of {MAX_EPOCH:,}"
        raise LowresError(problem, key="data.train", fix="lower the files' `weight`, and raise `epochs` instead")
    examples = [(workload.largest, workload.rank_share(profile.world_size))]
    if workload.largest_evaluated:
        examples.append((workload.largest_evaluated, workload.evaluation_share(profile.world_size)))
    for sizes, share in examples:
        count = min(share, max(profile.micro_batch_size or [1]))
        if count > MAX_TRACED_EXAMPLES:
            problem = f"a micro-batch of {count:,} examples is over the limit of {MAX_TRACED_EXAMPLES:,}"
            raise LowresError(problem, fix="lower the profile's `micro_batch_size`, or set it to auto")
        for key, length, limit, unit in _lengths(task, sizes):
            if count * length > limit:
                raise LowresError(
                    f"a micro-batch of {count:,} x {length:,.0f} {unit} is over the limit of {limit:,} {unit}",
                    key=key,
                    fix=f"lower `{key}`" + " or the profile's `micro_batch_size`" * (count > 1),
                )


def largest_micro_batch(task: TaskProtocol[Any], sizes: Sizes) -> int:
    """Return the most examples of these sizes that the planner may put in a micro-batch."""
    counts = [int(limit // length) for _, length, limit, _ in _lengths(task, sizes) if length]
    return max(1, min([task.options.max_micro_batch, *counts]))


def _lengths(task: TaskProtocol[Any], sizes: Sizes) -> Iterator[tuple[str, float, int, str]]:
    """Yield each length of an example: the stage's key for it, its value, its limit in a pass, and its unit."""
    for key, (length,) in task.options.limits(np.array([sizes], dtype=float)).items():
        if key in _LENGTHS:
            yield key, length, *_LENGTHS[key]
