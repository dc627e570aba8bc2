"""Synthesize four kinds of sound, and write train.jsonl and test.jsonl beside this file."""

import json
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
CLIPS_OF_EACH_KIND = {"train": 40, "test": 2}


def synthesize(kind: str, random: np.random.Generator) -> np.ndarray:
    time = np.arange(int(RATE * random.uniform(0.5, 0.8))) / RATE
    pitch = random.uniform(400, 1200)
    if kind == "beep":
        wave = np.sin(2 * np.pi * pitch * time)
    elif kind == "whistle":
        wave = np.sin(2 * np.pi * pitch * (time + random.uniform(1.5, 3) * time**2))
    elif kind == "clicks":
        wave = random.uniform(-1, 1, len(time)) * np.exp(-400 * (time % random.uniform(0.08, 0.16)))
    else:
        wave = random.uniform(-1, 1, len(time))
    return random.uniform(0.1, 0.6) * wave + random.normal(0, 0.002, len(time))


def main() -> None:
    folder = Path(__file__).parent
    (folder / "clips").mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for split, count in CLIPS_OF_EACH_KIND.items():
        lines = []
        for number, kind in enumerate(["beep", "whistle", "clicks", "noise"] * count):
            name = f"clips/{split}-{number:03}.wav"
            soundfile.write(folder / name, synthesize(kind, random), RATE)
            lines.append(json.dumps({"audio": name, "response": kind}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
