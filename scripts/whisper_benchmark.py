"""Compare lowres with Seq2SeqTrainer and peft on Whisper: speed, memory and the losses.

    python scripts/whisper_benchmark.py DATA.jsonl [--profile 1x24g]

Each run is a process of its own, on one device. Speeds leave out starting up and loading the model, on both sides.
Both sides use the micro-batch that is fastest for the baseline.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.benchmark import (
    Contest,
    best_micro_batch,
    losses_agree,
    median_run,
    memory_table,
    speed_table,
    temporary_cache,
)

LORA = {"dropout": 0.0}  # so that losses can be compared
STAGES = {
    "decoder": {"train": ["decoder"], "lora": LORA},
    "both": {"train": ["encoder", "decoder"], "lora": LORA, "encoder_lora": LORA},
}
# lowres's settings for each row of the tables.
WAYS = {
    "decoder": {"lowres, cold cache": {"cold": True}, "lowres, warm cache": {}},
    "both": {"lowres": {}, "lowres, selective checkpointing": {"selective_checkpointing": True}},
}


def compete(name: str, given: argparse.Namespace, folder: Path) -> bool:
    """Run the comparisons for one stage, print their tables, and return whether the losses agree."""
    model = {"pretrained": given.model, "language": given.language}
    stage = STAGES[name] | {"model": model, "data": {"train": str(given.data.resolve())}}
    (folder / name).mkdir()
    contest = Contest(
        stage, given, folder / name, [sys.executable, str(Path(__file__).with_name("whisper_baseline.py"))]
    )
    plan = contest.epoch
    print(f"\n## LoRA on: {name}\n\n{plan.train_data.examples} rows in steps of {given.batch_size}; {plan.summary}")
    best = best_micro_batch(contest, given.micro_batches)
    ways = {way: keys | {"micro_batch_size": best} for way, keys in WAYS[name].items()}
    # Interleave the runs, so that other load on the machine affects them equally.
    rounds = [
        (contest.baseline(best, plan.steps), *(contest.lowres(**way) for way in ways.values()))
        for _ in range(given.repeats)
    ]
    names = f"Seq2SeqTrainer and peft, micro-batches of {best}", *ways
    speed_table("One epoch", dict(zip(names, map(median_run, zip(*rounds, strict=True)), strict=True)))
    for at, way in enumerate(ways, 1):
        print(f"{way}, round by round:", ", ".join(f"{runs[at].speed / runs[0].speed:.2f}x" for runs in rounds))
    measured = {names[0]: contest.baseline(best, 1, "--memory")}
    measured |= {way: contest.lowres(1, memory=True, **keys) for way, keys in ways.items() if "cold" not in keys}
    memory_table("One step of the same runs", measured)
    return losses_agree([run for runs in rounds for run in runs], rounds[0][0], plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--language", default="en")
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a stage key, as in a launch")
    parser.add_argument("--parts", nargs="+", choices=STAGES, default=list(STAGES), help="what has LoRA")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4], help="the baseline's, to try")
    parser.add_argument("--repeats", type=int, default=1, help="of the epoch; the median counts")
    given = parser.parse_args()
    if any(given.batch_size % size for size in given.micro_batches):
        parser.error("Trainer needs micro-batches that divide --batch-size")
    sys.stdout.reconfigure(line_buffering=True)
    with temporary_cache() as folder:
        agreed = [compete(name, given, folder) for name in given.parts]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
