"""Write the manifests for LTU's curriculum: the questions that ask for a sound's name, and all questions."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with train.jsonl and test.jsonl")
parser.add_argument("--question", default="What sound is this?", help="the one that asks for a sound's name")
given = parser.parse_args()

for name, split, names_only in (("names", "train", True), ("questions", "train", False), ("test-names", "test", True)):
    rows = map(json.loads, (given.folder / f"{split}.jsonl").read_text(encoding="utf-8").splitlines())
    kept = [row for row in rows if row["prompt"] == given.question or not names_only]
    lines = (json.dumps(row | {"audio": str((given.folder / row["audio"]).resolve())}) + "\n" for row in kept)
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))
    print(f"{name}.jsonl: {len(kept)} rows")
