"""Train the digits recipe with and without augmentation, and score both on clean test clips and on noisy ones.

The noise of the test clips comes from other recordings than the noise of training.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

import lowres
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.data.audio_folders import audio_files
from lowres.data.augmentation import with_noise

RECIPE = Path(__file__).parents[1] / "recipes" / "digits"
RATIOS = (10, 0)  # in dB


def noisy_copy(manifest: Path, noises: list[np.ndarray], snr: int, folder: Path) -> Path:
    """Add to each clip a stretch of one of the noises, drawn again if it is silent. Every ratio gets the same one."""
    folder.mkdir(parents=True, exist_ok=True)
    random, lines = np.random.RandomState(0), []
    for number, row in enumerate(map(json.loads, manifest.read_bytes().splitlines())):
        wave, noise = read_clip(whole(manifest.parent / row["audio"])), np.zeros(1)
        while np.abs(noise).max() < 1e-3:
            source = noises[random.randint(len(noises))]
            noise = source[random.randint(max(1, len(source) - len(wave))) :][: len(wave)]
        soundfile.write(folder / f"{number}.wav", with_noise(wave, noise, snr), SAMPLE_RATE, "FLOAT")
        lines.append(json.dumps(row | {"audio": f"{number}.wav"}) + "\n")
    (copy := folder / f"{snr}db.jsonl").write_text("".join(lines))
    return copy


def stages(folder: Path) -> list[dict]:
    first = {"extends": RECIPE / "stage1.yaml", "output_dir": folder / "1"}
    return [first, {"extends": RECIPE / "stage2.yaml", "init_from": folder / "1", "output_dir": folder / "2"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "train_noise", "test_noise", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoder", action="store_true", help="train the encoder too, and with more noise")
    given = parser.parse_args()
    noises = [read_clip(whole(path)) for path in audio_files(given.test_noise)[0]]
    tests = [given.test, *(noisy_copy(given.test, noises, snr, given.output / f"test-{snr}") for snr in RATIOS)]
    both = {"data.augment.speed": [0.9, 1.0, 1.1], "data.augment.noise.path": given.train_noise}
    shared = {"data.train": given.train, "seed": given.seed, "model.projector.type": "mlp"}
    if given.encoder:
        shared |= {"train": ["encoder", "projector"], "learning_rates.encoder": 1e-4}
        both |= {"data.augment.noise.snr": [0, 20], "data.augment.noise.probability": 0.8}
    kinds = {"plain": {}, "speed-noise": both, "all": both | {"data.augment.spec_augment": True}}
    print("| | Clean |", *(f"{snr} dB |" for snr in RATIOS))
    for name, keys in kinds.items():
        listed = stages(given.output / f"{name}{'-encoder' * given.encoder}-{given.seed}")
        run = lowres.launch_stages(listed, "cpu", keys | shared)[-1]
        command = [sys.executable, "-m", "lowres", "eval", run, "--json", "--set=eval.metrics=wer,exact_match"]
        done = subprocess.run([*command, *(f"--data={it}" for it in tests)], stdout=subprocess.PIPE, check=True)
        results = map(json.loads, done.stdout.splitlines())
        cells = ("{:.1%} ({:.1%} to {:.1%}) |".format(it["wer"], *it["intervals"]["wer"]) for it in results)
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
