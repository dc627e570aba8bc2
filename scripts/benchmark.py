"""Compare lowres with transformers' Trainer and peft: speed, memory, the gain from each speed-up, and the losses.

    python scripts/benchmark.py DATA.jsonl [--group-by-audio] [--profile 1x24g]

With `--peer PYTHON`, from scripts/install-peer, the other side is LLaMA-Factory, on a small random Qwen2-Audio.
Each run is a process of its own, on one device. Speeds leave out starting up and loading the LLM, on both sides.
"""

import argparse
import json
import operator
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lowres.config.loading import load_profile, load_stage
from lowres.config.sizes import format_bytes
from lowres.files import locations
from lowres.launch.configs import Launch, prepare_launch
from lowres.launch.planning import plan_stages
from lowres.plan.plan import Plan
from lowres.run.folder import PLAN_FILE
from scripts.model_shapes import save_small_qwen2_audio

SPEEDUPS = {
    "encoder_cache": "+ encoder cache",
    "packing": "+ packing",
    "shared_prefixes": "+ shared beginnings",
    "background_loading": "+ loading in the background",
}
PEER_LOSS_TOLERANCE = 0.02
PARTS = ("memory", "gains", "compile")
LOSS_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Run:
    examples: int
    seconds: float
    losses: list[float]
    above_weights: int | None
    wall_seconds: float
    steps: tuple[tuple[int, float], ...] = ()  # the examples and the seconds of each

    @property
    def speed(self) -> float:
        return self.examples / self.seconds


class Contest:
    def __init__(self, stage: dict, given: argparse.Namespace, folder: Path, baseline: list[str]) -> None:
        """`baseline` is the command that trains a plan with the other side."""
        self._profile, self._overrides, self._folder, self._baseline = given.profile, given.set, folder, baseline
        self._runs = 0
        self._stage = folder / "stage.yaml"
        shared = {"batch_size": given.batch_size, "schedule": "constant", "output_dir": "unused"}
        self._stage.write_text(json.dumps(stage | shared))
        self.epoch = self.plan()

    def plan(self, steps: int | None = None, **settings: object) -> Plan:
        """Plan the stage without sharding or quantization, since the baseline has neither."""
        self._runs += 1
        in_plan = {key: settings.pop(key) for key in ("shared_prefixes", "background_loading") if key in settings}
        settings |= {"devices": 1, "zero_stage": 0, "offload": "none", "quantization": "none"}
        source = load_profile(self._profile, [f"profile.{key}={str(value).lower()}" for key, value in settings.items()])
        keys = [*self._overrides, f"output_dir={self._folder / str(self._runs)}", f"max_steps={steps or 'null'}"]
        return plan_stages([load_stage(self._stage, keys)], source, rehearse=False, dry_run=False)[0].plan.changed(
            **in_plan
        )

    def lowres(self, steps: int | None = None, *, cold: bool = False, memory: bool = False, **settings: object) -> Run:
        plan = self.plan(steps, **settings)
        if cold:
            shutil.rmtree(locations.encoder_cache(), ignore_errors=True)
        launch = prepare_launch(plan, plan.run.path)
        _, wall = _timed(launch, launch.command, {"LOWRES_MEMORY_CAP": "1TiB"} if memory else {})
        lines = [json.loads(line) for line in plan.run.metrics.read_text().splitlines()]
        trained, events = [line for line in lines if "loss" in line], {line.get("event"): line for line in lines}
        counts = plan.parameters
        weights = plan.dtype_bytes * (counts.total - counts.cached - counts.trainable) + 4 * counts.trainable
        return Run(
            examples=sum(line["examples"] for line in trained),
            seconds=sum(line["seconds"] for line in trained) + events.get("cache", {}).get("seconds", 0),
            losses=[line["loss"] for line in trained],
            above_weights=events["memory"]["measured_bytes"] - weights if memory else None,
            wall_seconds=wall,
            steps=tuple((line["examples"], line["seconds"]) for line in trained),
        )

    def baseline(self, micro_batch: int, steps: int, *flags: str) -> Run:
        launch = prepare_launch(self.epoch, self.epoch.run.path)
        script = [*self._baseline, str(launch.folder / PLAN_FILE)]
        # With several GPUs visible, Trainer would use them all.
        card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        command = [*script, f"--micro-batch={micro_batch}", f"--steps={steps}", *flags]
        output, wall = _timed(launch, command, card if self.epoch.device == "cuda" else {})
        figures = json.loads(output.splitlines()[-1])
        return Run(*(figures[name] for name in ("examples", "seconds", "losses", "above_weights")), wall_seconds=wall)


def audio_llm_contest(given: argparse.Namespace, folder: Path) -> Contest:
    stage = {
        "model": {"encoder": given.encoder, "llm": given.llm},
        "train": ["projector", "llm"],
        "lora": {"dropout": 0.0},  # so that losses can be compared
        "data": {"train": str(given.data.resolve()), "group_by_audio": given.group_by_audio},
    }
    if given.peer:  # which leaves the projector frozen
        model = save_small_qwen2_audio(folder / "model", given.encoder, given.llm)
        stage |= {"model": {"pretrained": str(model)}, "train": ["llm"]}
    python, name = (given.peer, "peer.py") if given.peer else (sys.executable, "baseline.py")
    return Contest(stage, given, folder, [python, str(Path(__file__).with_name(name))])


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """Give lowres a cache that can be emptied safely. Downloaded models stay where they are."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HF_HOME", str(locations.cache().parent / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = folder
        yield Path(folder)


def _timed(launch: Launch, command: list[str], environment: dict[str, str]) -> tuple[str, float]:
    launch.write()
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | launch.environment | environment, capture_output=True, text=True)
    if done.returncode:
        raise (MemoryError if "OutOfMemoryError" in done.stderr else RuntimeError)(done.stderr[-3000:])
    return done.stdout, time.perf_counter() - started


def best_micro_batch(contest: Contest, sizes: list[int]) -> int:
    speeds = {}
    for size in sorted(sizes):
        try:
            speeds[size] = contest.baseline(size, 1).speed
        except MemoryError:
            if not speeds:
                raise
            break
    print(
        "The baseline's samples/s in one step, by micro-batch:", ", ".join(f"{n}: {s:.2f}" for n, s in speeds.items())
    )
    return max(speeds, key=speeds.__getitem__)


def speed_table(title: str, runs: dict[str, Run]) -> None:
    baseline = next(iter(runs.values()))
    print(f"\n| {title} | Samples/s | Over the baseline | Whole process |\n|---|---|---|---|")
    for name, run in runs.items():
        print(f"| {name} | {run.speed:.2f} | {run.speed / baseline.speed:.2f}x | {run.wall_seconds:.0f} s |")


def median_run(runs: tuple[Run, ...]) -> Run:
    medians = {name: statistics.median(getattr(run, name) for run in runs) for name in ("seconds", "wall_seconds")}
    return replace(runs[0], **medians)


def compile_table(contest: Contest, repeats: int) -> list[Run]:
    """Print compiled and uncompiled speeds. Each run starts with an empty compiler cache."""
    print("\n| One epoch, warm cache | First step | Samples/s after it | Over not compiled |\n|---|---|---|---|")
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            pair = {"Not compiled": contest.lowres(), "Compiled": contest.lowres(compile=True)}
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]
        speeds = {name: operator.truediv(*map(sum, zip(*run.steps[1:], strict=True))) for name, run in pair.items()}
        for name, run in pair.items():
            ratio = speeds[name] / speeds["Not compiled"]
            print(f"| {name} | {run.steps[0][1]:.0f} s | {speeds[name]:.2f} | {ratio:.2f}x |")
        runs += pair.values()
    return runs


def compete(contest: Contest, given: argparse.Namespace) -> bool:
    """Run the comparisons, print their tables, and return whether the losses agree."""
    plan = contest.epoch
    print(f"{plan.train_data.examples} rows in steps of {given.batch_size}; {plan.device}, {plan.summary}")
    best = best_micro_batch(contest, given.micro_batches)
    # Interleave the runs, so that other load on the machine affects them equally.
    rounds = [
        (contest.baseline(best, plan.steps), contest.lowres(cold=True), contest.lowres()) for _ in range(given.repeats)
    ]
    names = (
        f"{'LLaMA-Factory' if given.peer else 'Trainer and peft'}, micro-batches of {best}",
        "lowres, cold cache",
        "lowres, warm cache",
    )
    speed_table("One epoch", dict(zip(names, map(median_run, zip(*rounds, strict=True)), strict=True)))
    print("\nWarm over the baseline, round by round:", ", ".join(f"{r[2].speed / r[0].speed:.2f}x" for r in rounds))
    if given.peer:
        # The peer puts different rows in each step, so only the mean losses are comparable.
        theirs, _, own = (statistics.mean(run.losses) for run in rounds[0])
        print(f"The epoch's mean loss is {own:.3f}, and the peer's {theirs:.3f}.")
        return abs(own / theirs - 1) <= PEER_LOSS_TOLERANCE

    steps = min(given.steps, plan.steps)
    reference = contest.baseline(best, steps, "--same-steps")
    compared = [run for _, *runs in rounds for run in runs]
    if "gains" not in given.skip:
        settings = dict.fromkeys(SPEEDUPS, False)
        runs = {"Trainer and peft": reference, "lowres: logits only at targets": contest.lowres(steps, **settings)}
        for key, name in SPEEDUPS.items():
            settings[key] = True
            runs[name] = contest.lowres(steps, **settings)
        runs["All, with selective checkpointing"] = contest.lowres(steps, selective_checkpointing=True)
        runs["All, with every layer checkpointed"] = contest.lowres(steps, gradient_checkpointing=True)
        speed_table(f"The first {steps} steps", runs)
        compared += runs.values()
    if "compile" not in given.skip and plan.steps > 1:
        compared += compile_table(contest, given.repeats)
    if "memory" not in given.skip:
        size = given.memory_micro_batch
        plain = {"micro_batch_size": size, "gradient_checkpointing": False, "selective_checkpointing": False}
        runs = {
            "Trainer and peft": contest.baseline(size, 1, "--same-steps", "--memory"),
            "lowres, no checkpointing": contest.lowres(1, memory=True, **plain),
            "lowres, selective": contest.lowres(1, memory=True, **plain | {"selective_checkpointing": True}),
        }
        memory_table(f"One step in micro-batches of {size}", runs)
        compared += runs.values()
    return losses_agree(compared, reference, plan)


def memory_table(title: str, runs: dict[str, Run]) -> None:
    baseline = next(iter(runs.values()))
    print(f"\n| {title} | Peak above the weights | Of the baseline's |\n|---|---|---|")
    for name, run in runs.items():
        print(f"| {name} | {format_bytes(run.above_weights)} | {run.above_weights / baseline.above_weights:.2f} |")


def losses_agree(runs: list[Run], reference: Run, plan: Plan) -> bool:
    gap = max(abs(own / theirs - 1) for run in runs for own, theirs in zip(run.losses, reference.losses, strict=False))
    agree = gap <= LOSS_TOLERANCE[plan.dtype]
    print(f"\nThe losses {'agree' if agree else 'DISAGREE'}: they are within {gap:.1e} of the baseline's.")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--group-by-audio", action="store_true")
    parser.add_argument("--peer", metavar="PYTHON", help="of LLaMA-Factory's environment")
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--encoder", default="openai/whisper-tiny", help="a Whisper model")
    parser.add_argument("--llm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a stage key, as in a launch")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="the baseline's, to try")
    parser.add_argument("--memory-micro-batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1, help="of the epoch; the median counts")
    parser.add_argument("--steps", type=int, default=2, help="for the gains and the losses")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[])
    given = parser.parse_args()
    if any(given.batch_size % size for size in (*given.micro_batches, given.memory_micro_batch)):
        parser.error("Trainer needs micro-batches that divide --batch-size")
    sys.stdout.reconfigure(line_buffering=True)
    with temporary_cache() as folder:
        sys.exit(not compete(audio_llm_contest(given, folder), given))


if __name__ == "__main__":
    main()
