"""Time `lowres data check` on a large LTU-style JSON array, and then on the index that it built.

Memory is the peak of the summed resident sets of the command and all its processes, mapped files included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import soundfile
from huggingface_hub import constants

CLIPS = 1_000
QUESTIONS = ["What is that sound?", "Describe the clip in one sentence.", "Where might this be?", "What happens next?"]
WORDS = "a dog barks while rain falls on the roof and someone speaks softly near a passing car in the distance".split()  # noqa: SIM905
# What a rank does on resuming: open the index, and find the examples of a step far into the run.
FIND_STEP = """
import sys
from pathlib import Path
from lowres.config.loading import load_stage
from lowres.data.order import steps_of
from lowres.tasks.text_rules_cache import text_rules
stage = load_stage(Path(sys.argv[1]), sys.argv[2:]).stage
index = text_rules(stage).check(stage.data, "train").index
assert len(index.take(next(steps_of(stage, index, done=987_654)))) == stage.batch_size
"""


def save_data(folder: Path, rows: int) -> Path:
    """Write the data. Every answer is different, so that caching tokens cannot help."""
    chance = random.Random(0)
    for number in range(CLIPS):
        soundfile.write(folder / f"{number}.flac", np.zeros(chance.randint(16_000, 160_000)), 16_000)
    with (folder / "rows.json").open("w") as file:
        for number in range(rows):
            answer = f"{' '.join(chance.choices(WORDS, k=8))} {number}"
            audio = folder / f"{chance.randrange(CLIPS)}.flac"
            row = {"instruction": chance.choice(QUESTIONS), "input": "", "audio_id": str(audio), "output": answer}
            file.write(("," if number else "[") + json.dumps(row) + "\n")
        file.write("]")
    model = {"encoder": "openai/whisper-tiny", "llm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    stage = {"model": model, "train": "projector", "data": {"train": "rows.json"}, "output_dir": "run"}
    (folder / "stage.yaml").write_text(json.dumps(stage | {"batch_size": 256, "max_steps": 10**6}))
    return folder / "stage.yaml"


def measured(*arguments: object) -> tuple[float, float, str]:
    """Run Python with these arguments; return its seconds, peak GiB and output."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - started, peak / 2**30, process.stdout.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 10**7])
    print(
        "| Rows | Check | Memory | Against the first | Check again | Find a step | Find it grouped | Dry run |\n"
        + "|---" * 8
        + "|"
    )
    first = None
    os.environ["HF_HOME"] = constants.HF_HOME  # which would otherwise move with lowres's cache
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            os.environ["XDG_CACHE_HOME"] = name
            stage = save_data(Path(name), rows)
            check = "-m", "lowres", "data", "check", stage, "--json"
            seconds, memory, output = measured(*check)
            assert json.loads(output)["rows"] == rows
            later = [check, ("-c", FIND_STEP, stage), ("-c", FIND_STEP, stage, "data.group_by_audio=true")]
            later.append(("-m", "lowres", "launch", "--profile", "1x24g", stage, "--dry-run", "--json"))
            times = " | ".join(f"{measured(*command)[0]:.1f} s" for command in later)
            first = first or seconds
            print(f"| {rows:,} | {seconds:.0f} s | {memory:.2f} GiB | {seconds / first:.1f}x | {times} |", flush=True)


if __name__ == "__main__":
    main()
