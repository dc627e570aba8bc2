"""Train the wakeword recipe on a spoken digit, export it, and score the test clips with openWakeWord's own `Model`.

Training sees no test clip. Each is converted once to the 16-bit, 16 kHz file that `Model` needs, and lowres reads the
same file.
"""

import argparse
import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openwakeword
import soundfile

import lowres
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.data.audio_folders import audio_files

STAGE = Path(__file__).parents[1] / "recipes" / "wakeword" / "stage1.yaml"
THRESHOLD = 0.5  # openWakeWord's default
NOISE_GAIN = 0.1  # 20 dB below the clip


def to_pcm(wave: np.ndarray) -> np.ndarray:
    return np.clip(np.round(wave * 32768), -32768, 32767).astype(np.int16)


def train(clips: dict[Path, int], digit: int, folder: Path) -> Path:
    """Leave the run in `folder`, and return the exported file."""
    for clip, said in clips.items():
        (target := folder / ("positive" if said == digit else "negative")).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(clip, target / clip.name)
    data = {"data.train": [folder / "positive", folder / "negative"], "data.eval": None, "eval.steps": None}
    (run,) = lowres.launch_stages(STAGE, "cpu", data | {"output_dir": folder / "run"})
    export = ["export", run, folder / "export", "--format", "onnx", "--trust-remote-code"]
    subprocess.run([sys.executable, "-m", "lowres", *export], check=True, stdout=sys.stderr)
    # `Model` names its scores after the file.
    return Path(shutil.copyfile(folder / "export" / "wakeword.onnx", folder / f"{digit}.onnx"))


def highest(predictions: list[dict[str, float]]) -> np.ndarray:
    return np.max([list(scores.values()) for scores in predictions], axis=0)


def in_noise(wave: np.ndarray, noise: np.ndarray) -> np.ndarray:
    padded = np.pad(wave, SAMPLE_RATE)
    return to_pcm(padded + np.resize(noise, len(padded)) * NOISE_GAIN * wave.std() / noise.std())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder whose metadata.csv has file_name, digit and split")
    parser.add_argument("noise", type=Path, help="a folder of other sounds, for the test only")
    parser.add_argument("output", type=Path)
    parser.add_argument("digits", type=int, nargs="+")
    given = parser.parse_args()
    with (given.data / "metadata.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    training, test = (
        {given.data / row["file_name"]: int(row["digit"]) for row in rows if row["split"] == split}
        for split in ("train", "test")
    )
    models = [str(train(training, digit, given.output / str(digit))) for digit in given.digits]

    waves = [read_clip(whole(clip)) for clip in test]
    (given.output / "test").mkdir(exist_ok=True)
    files = [given.output / "test" / clip.name for clip in test]
    for file, wave in zip(files, waves, strict=True):
        soundfile.write(file, to_pcm(wave), SAMPLE_RATE)
    alone = np.array([highest(openwakeword.Model(models).predict_clip(str(file))) for file in files])
    noises, random = audio_files(given.noise)[0], np.random.RandomState(0)
    listener, noisy = openwakeword.Model(models), np.empty_like(alone)
    for at in random.permutation(len(waves)):
        noise = read_clip(whole(noises[random.randint(len(noises))]))
        noisy[at] = highest(listener.predict_clip(in_noise(waves[at], noise), padding=0))

    print("| Digit | Found | Others accepted | Found in noise | Accepted in noise | Largest difference from lowres |")
    for at, digit in enumerate(given.digits):
        own = lowres.load(given.output / str(digit) / "run", cpu=True, trust_remote_code=True).generate(files)
        is_word = np.array(list(test.values())) == digit
        counts = [
            f"{(scores[chosen, at] >= THRESHOLD).sum()} of {chosen.sum()}"
            for scores in (alone, noisy)
            for chosen in (is_word, ~is_word)
        ]
        print("|", " | ".join([str(digit), *counts, f"{np.abs(alone[:, at] - own).max():.0e}"]), "|", flush=True)


if __name__ == "__main__":
    main()
