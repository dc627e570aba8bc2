"""The tables of docs/memory.md, but for the sweep, made with the `lowres` command.

python -m scripts.memory_tables [published] [fits] [speed]
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lowres.config.sizes import format_bytes
from scripts.model_shapes import SHAPES, save_config, save_stage

LOWRES = [sys.executable, "-m", "lowres"]


def lowres(*arguments: object) -> str:
    return subprocess.run([*LOWRES, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True).stdout


def stage_for(folder: Path, llm: str) -> Path:
    models = [save_config(folder / name, SHAPES[name]) for name in ("whisper-large-v1", llm)]
    data = {"train": "unread.jsonl", "max_seconds": 10, "max_tokens": 108}
    return save_stage(folder / f"{llm}.yaml", *models, data=data, batch_size=256)


def published(folder: Path) -> None:
    print("| Run | Measured | Estimated | Error |\n|---|---|---|---|")
    with Path(__file__).with_name("published_peaks.csv").open() as file:
        for row in csv.DictReader(file):
            model = save_config(folder / row["model"], SHAPES[row["model"]])
            peak = json.loads(lowres("estimate", model, *row["flags"].split(), "--gpu", row["gpu"], "--json"))[
                "peak_bytes"
            ]
            measured = int(row["allocated_bytes"])
            sizes = f"{measured / 2**30:.2f} GiB | {peak / 2**30:.2f} GiB"
            print(f"| {row['model']}, {row['name']} | {sizes} | {peak / measured - 1:+.1%} |", flush=True)


def fits(folder: Path) -> None:
    for llm in ("Vicuna-7B", "Llama-13B", "Llama-2-70B"):
        print(f"whisper-large-v1 + {llm}\n{lowres('compare', stage_for(folder, llm), '--no-data')}", flush=True)
    refused = [*LOWRES, "launch", "--profile", "1x24g", stage_for(folder, "Llama-2-70B"), "--dry-run", "--no-data"]
    print(f"exit code {subprocess.run(refused, check=False).returncode}")


def speed(folder: Path) -> None:
    print("| Dry run of 7B on 4x24g | Seconds | Peak resident memory |\n|---|---|---|")
    command = [*LOWRES, "launch", "--profile", "4x24g", stage_for(folder, "Vicuna-7B"), "--dry-run", "--no-data"]
    for name in ("First", "Repeated"):
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"the dry run failed: {command}")
        print(f"| {name} | {time.perf_counter() - started:.1f} | {format_bytes(usage.ru_maxrss * 1024)} |")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (published, fits, speed)}
    for chosen in sys.argv[1:] or tables:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            tables[chosen](Path(scratch))
