"""Train a stage under a memory cap, and compare its micro-batches with those of the best safe duration budget.

Both split the same steps, longest clips first, within the same memory. A budget is safe if none of its micro-batches
is predicted to exceed that memory; a clip longer than the budget runs alone. The first value of the task's `sizes`
must be the number of audio samples.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from lowres.data.audio import SAMPLE_RATE
from lowres.data.batching import MemoryBudget, Sizes, split_step
from lowres.data.index import Index
from lowres.data.order import steps_of
from lowres.plan.plan import Plan
from lowres.run import metrics_log
from lowres.run.folder import PLAN_FILE, RunFolder, read_stored

Batch = list[Sizes]
DURATIONS: dict[str, Callable[[Batch], int]] = {
    "summed": lambda batch: sum(sizes[0] for sizes in batch),
    "padded": lambda batch: len(batch) * max(sizes[0] for sizes in batch),
}


def by_duration(steps: list[Batch], duration: Callable[[Batch], int], seconds: float) -> Iterator[Batch]:
    for step in steps:
        batch: Batch = []
        for sizes in sorted(step, reverse=True):
            if batch and duration([*batch, sizes]) > seconds * SAMPLE_RATE:
                yield batch
                batch = []
            batch.append(sizes)
        yield batch


def padded_seconds(batches: list[Batch]) -> float:
    return sum(map(DURATIONS["padded"], batches)) / SAMPLE_RATE


def best_safe(steps: list[Batch], duration: Callable[[Batch], int], budget: MemoryBudget) -> tuple[list[Batch], float]:
    """Return the split with the fewest micro-batches, and the smallest safe budget that gives it."""
    outcomes = []
    for seconds in (half / 2 for half in range(1, 2000)):
        batches = list(by_duration(steps, duration, seconds))
        if all(len(batch) <= budget.examples_that_fit(tuple(map(max, zip(*batch, strict=True)))) for batch in batches):
            outcomes.append((batches, seconds))
    return min(outcomes, key=lambda outcome: len(outcome[0]))


def compare(plan: Plan) -> None:
    assert plan.budget
    assert plan.train_data
    lowered = list(metrics_log.events(plan.run.metrics, "budget"))
    budget = plan.budget.model_copy(update={"room_bytes": lowered[-1]["room_bytes"]} if lowered else {})
    index = Index(Path(plan.train_data.index))
    steps = [[tuple(row["sizes"]) for row in index.take(positions)] for positions in steps_of(plan.stage, index)]
    ways = {
        "lowres": [
            [step[at] for at in batch]
            for step in steps
            for batch in split_step(step, 1, plan.micro_batch_size, budget)[0]
        ]
    }
    for name, duration in DURATIONS.items():
        batches, seconds = best_safe(steps, duration, budget)
        ways[f"a budget of {seconds:g} s, {name}"] = batches
    for name, batches in ways.items():
        print(f"{name}: {len(batches)} micro-batches, {padded_seconds(batches):,.0f} s with padding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("--memory", default="6GiB")
    parser.add_argument("--plan-for", metavar="PROFILE", help="do not train, but compare on this profile's plan")
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lowres", "launch", arguments.stage, f"--set=output_dir={folder}", *overrides]
        if arguments.plan_for:
            subprocess.run(
                [*command, "--profile", arguments.plan_for, "--dry-run", "--dump", folder],
                stdout=subprocess.DEVNULL,
                check=True,
            )
        else:
            command += ["--profile=cpu", f"--set=profile.memory={arguments.memory}"]
            subprocess.run(command, env=os.environ | {"LOWRES_MEMORY_CAP": arguments.memory}, check=True)
            print(f"out of memory: {len(list(metrics_log.events(RunFolder(Path(folder)).metrics, 'oom')))} times")
        compare(read_stored(Plan, Path(folder) / PLAN_FILE))


if __name__ == "__main__":
    main()
