"""Train one stage in fp32, bf16 and fp16, and in fp32 with another seed to show the run-to-run variation.

python -m scripts.compare_precision STAGE.yaml [--profile P] [--set KEY=VALUE]...
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.project import log_lines

RUNS = {
    "fp32": ["profile.dtype=fp32", "seed=0"],
    "bf16": ["profile.dtype=bf16", "seed=0"],
    "fp16": ["profile.dtype=fp16", "seed=0"],
    "fp32, another seed": ["profile.dtype=fp32", "seed=1"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", help="with a `data.eval`")
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    print("| Run | Loss on `data.eval` | Mean gap to fp32's step losses | Steps skipped |\n|---|---|---|---|")
    reference: list[float] = []
    for name, keys in RUNS.items():
        with tempfile.TemporaryDirectory() as run:
            flags = [f"--set={key}" for key in (*given.set, *keys, f"output_dir={run}")]
            subprocess.run(
                [sys.executable, "-m", "lowres", "launch", "--profile", given.profile, given.stage, *flags], check=True
            )
            losses = [line["loss"] for line in log_lines(Path(run))]
            (evaluation,), skipped = log_lines(Path(run), "eval"), len(log_lines(Path(run), "overflow"))
        reference = reference or losses
        gap = statistics.mean(abs(own / other - 1) for own, other in zip(losses, reference, strict=True) if own)
        print(f"| {name} | {evaluation['metrics']['loss']:.4f} | {gap:.2%} | {skipped} |", flush=True)


if __name__ == "__main__":
    main()
