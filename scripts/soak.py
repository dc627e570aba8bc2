"""Kill a tiny run at seeded random times, resume it under other profiles, and compare it with an uninterrupted run.

python -m scripts.soak [KILLS] [SEED]
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import psutil
import torch

from lowres.models.pretrained import silence_transformers
from tests.support import tiny
from tests.support.project import Project, final_weights, log_lines, set_flags
from tests.support.running import Running, are_gone

PROFILES = [
    {},
    {"micro_batch_size": 2, "gradient_checkpointing": True},
    {"packing": False, "encoder_cache": False},
    {"devices": 2},
    {"devices": 2, "zero_stage": 1},
    {"devices": 2, "zero_stage": 2, "offload": "optimizer"},
    {"devices": 2, "zero_stage": 3},
]
STEPS_FOR_EACH_KILL = 30
STEPS_IN_AN_EPOCH = 3
# With a cap, the CPU's live tensors are counted.
METERED = {"LOWRES_MEMORY_CAP": "1TiB"}


def disturb(running: Running, chance: random.Random, devices: int) -> str:
    """Send SIGKILL or SIGTERM to the launcher or a rank, and return a description of it."""
    running.until_training()
    family = running.family()
    victims = {"the launcher": running.launcher, **{f"rank {rank}": running.worker(rank) for rank in range(devices)}}
    name, number = chance.choice(list(victims)), chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
    time.sleep(chance.uniform(0, 1.5))
    with suppress(psutil.NoSuchProcess):
        victims[name].send_signal(number)
    running.launcher.wait(120)
    if not are_gone(family):
        sys.exit("a worker outlived its launcher")
    return f"{number.name} to {name}"


def memory_growth(run: Path) -> float:
    """Return the largest relative growth of live tensors in one launch, between the same steps of different epochs."""
    growth = [0.0]
    logged = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    lines = (line for line in logged if line.get("event") in (None, "start"))
    for is_step, group in groupby(lines, lambda line: "loss" in line):
        # The first epoch is left out: the optimizer's state appears in it.
        live = [line["live_bytes"] for line in group][STEPS_IN_AN_EPOCH:] if is_step else []
        if len(live) >= 2 * STEPS_IN_AN_EPOCH:
            growth.append(min(live[-STEPS_IN_AN_EPOCH:]) / min(live[:STEPS_IN_AN_EPOCH]) - 1)
    return max(growth)


def soak(project: Project, kills: int, seed: int) -> bool:
    chance, steps = random.Random(seed), STEPS_FOR_EACH_KILL * (kills + 1)
    changes = {"max_steps": steps, "learning_rate": 1e-4, "max_grad_norm": 1.0}
    project.lowres("launch", "--profile", "cpu", project.stage("undisturbed", **changes))
    stage = project.stage(**changes, save_steps=2)
    plan = project.plan(stage)
    for number in range(1, kills + 1):
        settings = chance.choice(PROFILES)
        with Running(
            project.folder, ["-m", "lowres", "launch", "--profile", "cpu", stage, *set_flags(**settings)], **METERED
        ) as running:
            done = disturb(running, chance, settings.get("devices", 1))
        print(f"{number}: {settings or 'one process'}, {done}; exit code {running.launcher.returncode}", flush=True)
    project.lowres("launch", "--profile", "cpu", stage, env=os.environ | METERED)

    run, undisturbed = plan.run.path, project.folder / "runs" / "undisturbed"
    lines, expected = log_lines(run), log_lines(undisturbed)
    epochs = {
        sum(line["examples"] for line in lines[at : at + STEPS_IN_AN_EPOCH])
        for at in range(0, steps, STEPS_IN_AN_EPOCH)
    }
    # Matching losses also show that each step had the same examples.
    loss_gap = max(abs(own["loss"] / other["loss"] - 1) for own, other in zip(lines, expected, strict=True))
    weights = final_weights(run), final_weights(undisturbed)
    weight_gap = max((value - weights[1][name]).abs().max().item() for name, value in weights[0].items())
    growth = memory_growth(run)
    checks = {
        f"each of {steps} steps is logged once": [line["step"] for line in lines] == list(range(1, steps + 1)),
        f"each epoch has all {tiny.ROWS} examples": epochs == {tiny.ROWS},
        f"each step's loss is within {loss_gap:.1e} of the undisturbed run's": loss_gap < 1e-4,
        f"the weights are within {weight_gap:.1e}": weight_gap < 1e-5,
        f"live memory grew by at most {growth:.1%} in a launch": growth < 0.01,
    }
    for text, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {text}")
    return all(checks.values())


def main(kills: int = 20, seed: int = 0) -> None:
    silence_transformers()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(XDG_CACHE_HOME=name, OMP_NUM_THREADS="1")
        tiny.save_models(folder)
        tiny.save_data(folder)
        sys.exit(not soak(Project(folder, folder), kills, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
