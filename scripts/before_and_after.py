"""Print a run's answers to a manifest's clips, beside those of the same model untrained. On the CPU."""

import json
import sys
from pathlib import Path

from lowres.config.settings import Settings
from lowres.inference.loading import load_model
from lowres.models.pretrained import silence_transformers
from lowres.run.folder import RunFolder
from lowres.run.saved_model import open_saved

ANSWER_TOKENS = 8


def main(run: RunFolder, manifest: Path) -> None:
    silence_transformers()
    record = run.read_record()
    models = [load_model(record, weights, Settings(device="cpu")) for weights in (None, open_saved(run.path, print))]
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    print(f"\nUnseen clips, asked: {record.prompt}\n{'clip':<22}{'truth':<10}{'before':<48}after")
    right = 0
    for row in rows:
        answers = [model.answer(manifest.parent / row["audio"], record.prompt or "", ANSWER_TOKENS) for model in models]
        before, after = (" ".join(answer.text.split()) + ("" if answer.complete else "...") for answer in answers)
        print(f"{row['audio']:<22}{row['response']:<10}{before:<47} {after}")
        right += after == row["response"]
    print(f"{right} of {len(rows)} right after training.")


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), Path(sys.argv[2]))
