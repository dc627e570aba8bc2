"""Write train.jsonl and test.jsonl beside this file, from the Free Spoken Digit Dataset's recordings."""

import argparse
import json
import sys
from pathlib import Path

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TAKES = {"train": range(5, 15), "test": range(2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder of files named like 7_george_12.wav")
    recordings = parser.parse_args().recordings.resolve()
    for split, takes in TAKES.items():
        clips = sorted(clip for take in takes for clip in recordings.glob(f"[0-9]_*_{take}.wav"))
        if not clips:
            sys.exit(f"{recordings} holds no files named like 7_george_{takes[0]}.wav")
        rows = [{"audio": str(clip), "response": WORDS[int(clip.name[0])]} for clip in clips]
        manifest = Path(__file__).with_name(f"{split}.jsonl")
        manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{manifest}: {len(rows)} rows")


if __name__ == "__main__":
    main()
