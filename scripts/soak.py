"""Disturb a tiny run in seeded random ways, resume it under other profiles, and compare it with an undisturbed run.

    python -m scripts.soak [EVENTS] [SEED]

If TMPDIR is on a disk of under 1 GiB, that disk is really filled. Otherwise a limit on file sizes stands in for it.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

import psutil
import torch

from lowres.files import locations
from lowres.models.pretrained import silence_transformers
from lowres.run import metrics_log
from lowres.run.checkpoints import newest_first
from lowres.run.folder import RunFolder
from tests.support import forked, tiny
from tests.support.mishaps import in_workers
from tests.support.project import Project, final_weights, log_lines, self_contained, set_flags
from tests.support.running import Running, are_gone, full_disk, stop_ignoring_signals

PROFILES = [
    {},
    {"micro_batch_size": 2, "gradient_checkpointing": True},
    {"packing": False, "encoder_cache": False},
    {"devices": 2},
    {"devices": 2, "zero_stage": 1},
    {"devices": 2, "zero_stage": 2, "offload": "optimizer"},
    {"devices": 2, "zero_stage": 3},
]
EVENTS = [
    "kill",
    "SIGTERM",
    "hang-up",
    "dead pipe",
    "full disk",
    "moved folder",
    "kill in the cache",
    "kill in evaluation",
]
STEPS_FOR_EACH_EVENT = 20
STEPS_IN_AN_EPOCH = 3
EVALUATION_STEPS = 10
# With a cap, the CPU's live tensors are counted.
METERED = {"LOWRES_MEMORY_CAP": "1TiB"}
# These parts of a tiny run take milliseconds, so the workers linger after each call, to be killed there.
LINGER = """
import time
from {module} import {owner} as owner
method = owner.{method}
def lingering(self, *arguments):
    result = method(self, *arguments)
    {then}
    print("lingering", flush=True)
    time.sleep(0.5)
    return result
owner.{method} = lingering
"""
LINGERING = {
    "kill in the cache": LINGER.format(module="lowres.data.shards", owner="Shards", method="put", then="self.flush()"),
    "kill in evaluation": LINGER.format(
        module="lowres.tasks.audio_llm.generation", owner="AnswerGenerator", method="score", then=""
    ),
}


class Soak:
    def __init__(self, project: Project, scratch: Path, seed: int) -> None:
        self.project, self._scratch, self._chance = project, scratch, random.Random(seed)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.project.folder / "runs" / "stage")

    def draw_events(self, count: int) -> list[str]:
        """Return about as many of each kind, in a random order."""
        return self._chance.sample((EVENTS * count)[:count], count)

    def launch_and_disturb(self, event: str, number: int) -> str:
        """Return what was done, or exit if the launch did not end as it should."""
        profiles = [it for it in PROFILES if event != "kill in the cache" or it.get("encoder_cache", True)]
        settings, variables = self._chance.choice(profiles), dict(METERED)
        if event == "moved folder":
            (moved := self._scratch / f"place-{number}" / ("deeper/" * (number % 2)) / "project").parent.mkdir(
                parents=True
            )
            self.project = Project(self.project.folder.rename(moved), self.project.assets)
        if event == "kill in the cache":
            shutil.rmtree(locations.encoder_cache(), ignore_errors=True)
        if event in LINGERING:
            variables |= in_workers(self._scratch, LINGERING[event])
        stage = self.project.folder / "stage.yaml"
        arguments = ["-m", "lowres", "launch", "--profile", "cpu", stage, *set_flags(**settings)]
        through = {"hang-up": "terminal", "dead pipe": "pipe"}.get(event)
        with Running(self._scratch, arguments, through, **variables) as running:
            running.until(lambda: ("lingering" if event in LINGERING else "is ready") in running.output)
            family = running.family()
            codes = self._disturb(event, running, settings.get("devices", 1))
            if (code := running.launcher.wait(120)) not in codes:
                sys.exit(f"FAILED: after {event}, the exit code is {code}:\n{running.output}")
            if not are_gone(family):
                sys.exit("FAILED: a worker outlived its launcher")
        if code > 128 and newest_first(self.run)[0].step != self._last_step():
            sys.exit(f"FAILED: after {event}, step {self._last_step()} is not saved")
        return f"{event}, on {settings or 'one process'}; exit code {code} at step {self._last_step()}"

    def _disturb(self, event: str, running: Running, devices: int) -> tuple[int, ...]:
        """Make the event happen, and return the exit codes that are right after it."""
        victim = self._chance.choice([running.launcher, *map(running.worker, range(devices))])
        if event not in LINGERING:
            self._train_a_little(running)
        match event:
            case "SIGTERM":
                running.launcher.send_signal(signal.SIGTERM)
                return (143,)
            case "hang-up":
                running.cut_output()
                for _ in range(2):  # from the shell, and from the kernel
                    running.launcher.send_signal(signal.SIGHUP)
                    time.sleep(0.05)
                return (129,)
            case "dead pipe":
                running.cut_output()
                self._train_a_little(running)
                running.launcher.send_signal(signal.SIGINT)
                return (130,)
            case "full disk":
                with self._full_disk(running):
                    time.sleep(self._chance.uniform(0.5, 1.5))
                    running.launcher.send_signal(signal.SIGTERM)
                    time.sleep(self._chance.uniform(0, 3))
                return (143,)
        time.sleep(self._chance.uniform(0, 0.3))
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGKILL)
        return (-signal.SIGKILL, 1)

    def _last_step(self) -> int:
        return max((line["step"] for line in metrics_log.read(self.run.metrics) if "event" not in line), default=0)

    def _train_a_little(self, running: Running) -> None:
        goal = self._last_step() + self._chance.randint(1, STEPS_FOR_EACH_EVENT // 2)
        running.until(lambda: self._last_step() >= goal, pause=0.05)

    @contextmanager
    def _full_disk(self, running: Running) -> Iterator[None]:
        if shutil.disk_usage(self._scratch).total > 2**30:
            with full_disk([psutil.Process(running.launcher.pid), *running.family()]):
                yield
            return
        with tempfile.TemporaryFile(buffering=0, dir=self._scratch) as ballast:
            for size in (2**20, 1):
                with suppress(OSError):
                    while ballast.write(bytes(size)):
                        pass
            yield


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


def compare(run: Path, undisturbed: Path, steps: int) -> bool:
    lines, expected = log_lines(run), log_lines(undisturbed)
    starts = range(0, steps - STEPS_IN_AN_EPOCH + 1, STEPS_IN_AN_EPOCH)
    epochs = {sum(line["examples"] for line in lines[at : at + STEPS_IN_AN_EPOCH]) for at in starts}
    # Matching losses also show that each step had the same examples.
    loss_gap = max(abs(own["loss"] / other["loss"] - 1) for own, other in zip(lines, expected, strict=True))
    pairs = [(final_weights(run / part), final_weights(undisturbed / part)) for part in ("", "best")]
    weight_gap = max((value - other[name]).abs().max().item() for own, other in pairs for name, value in own.items())
    evaluated = [{line["step"] for line in log_lines(folder, "eval")} for folder in (run, undisturbed)]
    growth = memory_growth(run)
    checks = {
        f"each of {steps} steps is logged once": [line["step"] for line in lines] == list(range(1, steps + 1)),
        f"each epoch has all {tiny.ROWS} examples": epochs == {tiny.ROWS},
        f"all {len(evaluated[1])} evaluations took place": evaluated[0] == evaluated[1],
        f"each step's loss is within {loss_gap:.1e} of the undisturbed run's": loss_gap < 1e-4,
        f"the final and the best weights are within {weight_gap:.1e}": weight_gap < 1e-5,
        f"live memory grew by at most {growth:.1%} in a launch": growth < 0.01,
    }
    for text, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {text}")
    return all(checks.values())


def soak(scratch: Path, count: int, seed: int) -> bool:
    project, steps = self_contained(scratch / "project", scratch / "assets"), STEPS_FOR_EACH_EVENT * (count + 1)
    changes = {
        "max_steps": steps,
        "learning_rate": 1e-4,
        "max_grad_norm": 1.0,
        "data": {"eval": "assets/eval.jsonl", "max_tokens": 36},
        "eval": {"steps": EVALUATION_STEPS, "metrics": ["loss", "wer"]},
    }
    project.lowres("launch", "--profile", "cpu", project.stage("undisturbed", **changes))
    project.stage(**changes, save_steps=2)
    disturbed = Soak(project, scratch, seed)
    events = disturbed.draw_events(count)
    for number, event in enumerate(events, 1):
        print(f"{number}: {disturbed.launch_and_disturb(event, number)}", flush=True)
    print(", ".join(f"{times} x {event}" for event, times in Counter(events).items()))
    command = ["-m", "lowres", "launch", "--profile", "cpu", disturbed.project.folder / "stage.yaml"]
    with Running(scratch, command, **METERED) as running:
        running.launcher.wait()
        running.ends_with(0)
    return compare(disturbed.run.path, disturbed.run.path.with_name("undisturbed"), steps)


def main(count: int = 100, seed: int = 0) -> None:
    silence_transformers()
    torch.set_num_threads(1)
    forked.install()
    stop_ignoring_signals()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(XDG_CACHE_HOME=name, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        (assets := Path(name, "assets")).mkdir()
        tiny.save_models(assets)
        tiny.save_data(assets)
        sys.exit(not soak(Path(name), count, seed))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
