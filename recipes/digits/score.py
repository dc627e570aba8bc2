"""Count the clips of a manifest for which `lowres generate` gives exactly the row's response."""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.manifest.read_text().splitlines()]
    clips = [arguments.manifest.parent / row["audio"] for row in rows]
    done = subprocess.run([sys.executable, "-m", "lowres", "generate", arguments.run, *clips], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    answers = done.stdout.decode().splitlines()
    right = sum(answer == row["response"] for answer, row in zip(answers, rows, strict=True))
    print(f"{right} of {len(rows)} right ({right / len(rows):.1%})")


if __name__ == "__main__":
    main()
