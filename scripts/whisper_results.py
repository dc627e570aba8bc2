"""Measure what the Whisper recipe learns with released weights, and print the figures of docs/whisper.md.

    python scripts/whisper_results.py digits FSDD FOLDER
    python scripts/whisper_results.py timestamps LIBRISPEECH FOLDER

The data is a folder with a `metadata.csv` of `file_name`, `transcription` and `split`. The runs go into FOLDER.
`digits` needs faster-whisper, and whisper.cpp's `whisper-cli`.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import lowres
from lowres.data.audio import SAMPLE_RATE, read_clip, whole
from lowres.files import locations
from lowres.inference.export.ggml import GGML_FILE
from lowres.models.pretrained import silence_transformers
from lowres.scoring.normalizers import NORMALIZERS

ENGLISH = "zero one two three four five six seven eight nine"
GERMAN = "null eins zwei drei vier fünf sechs sieben acht neun"
RECORDING_SECONDS = 180
PAUSE_SECONDS = 0.3, 2.0


def read_rows(data: Path, split: str) -> list[dict]:
    with (data / "metadata.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    return [{"audio": data / row["file_name"], "text": row["transcription"].lower()} for row in rows]


def write_rows(path: Path, rows: list[dict]) -> Path:
    with path.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "lowres", *map(str, arguments)], stdout=sys.stderr, check=True)


def train(given: argparse.Namespace, run: Path, keys: dict) -> Path:
    keys = {"model.pretrained": given.model, "output_dir": run} | keys
    flags = [f"--set={key}={value}" for key, value in keys.items()]
    command("launch", "--profile", given.profile, locations.shipped("recipes") / "whisper" / "stage1.yaml", *flags)
    return run


def digits(given: argparse.Namespace) -> None:
    """Teach the German word for each English digit, and compare the answers of each export's tool."""
    from faster_whisper import WhisperModel

    folder, word_for = given.folder, dict(zip(ENGLISH.split(), GERMAN.split(), strict=True))
    splits = {
        it: [row | {"text": word_for[row["text"]]} for row in read_rows(given.data, it)] for it in ("train", "test")
    }
    files = [write_rows(folder / f"{name}.csv", rows) for name, rows in splits.items()]
    run = train(given, folder / "digits", dict(zip(("data.train", "data.eval"), files, strict=True)))
    exports = {"adapter": [], "merged": ["--merge"], "ctranslate2": ["--format=ctranslate2"], "ggml": ["--format=ggml"]}
    for name, flags in exports.items():
        command("export", run, folder / name, *flags)

    def pipeline(name: str) -> list[str]:
        transcribe = transformers.pipeline("automatic-speech-recognition", str(folder / name))
        if name == "adapter":
            transcribe.model.generation_config = transformers.GenerationConfig.from_pretrained(folder / name)
        return [transcribe(read_clip(whole(path)))["text"] for path in paths]

    def faster_whisper() -> list[str]:
        model = WhisperModel(str(folder / "ctranslate2"))
        options = {"language": "de", "without_timestamps": True, "suppress_tokens": []}
        return ["".join(it.text for it in model.transcribe(str(path), **options)[0]) for path in paths]

    def whisper_cli() -> list[str]:
        start = ["whisper-cli", "--model", folder / "ggml" / GGML_FILE, "--language", "de", "--no-timestamps"]
        # conda-forge's build uses no AVX, and is then twice as fast without flash attention.
        start += ["--threads", str(torch.get_num_threads()), "--no-flash-attn"]
        return [subprocess.run([*start, path], capture_output=True, text=True, check=True).stdout for path in paths]

    paths, (predictions,) = [row["audio"] for row in splits["test"]], run.glob("predictions/*.jsonl")
    own = [json.loads(line)["prediction"] for line in predictions.read_text().splitlines()]
    tools = {
        "lowres": lambda: own,
        "The pipeline, with the adapter": lambda: pipeline("adapter"),
        "The pipeline, merged": lambda: pipeline("merged"),
        "faster-whisper": faster_whisper,
        "whisper-cli": whisper_cli,
    }
    print(f"| Of {len(paths)} clips | Right | The same text as lowres |\n|---|---|---|")
    for name, answers in tools.items():
        found = np.char.strip(answers())
        print(f"| {name} | {sum(found == [row['text'] for row in splits['test']])} | {sum(found == own)} |", flush=True)


def join(rows: list[dict], path: Path, random: np.random.Generator) -> list[dict]:
    """Join clips from the end of `rows`, with pauses, into one recording. Return its segments."""
    pieces, segments, seconds = [], [], 0.0
    while rows and seconds < RECORDING_SECONDS:
        row = rows.pop()
        pause, wave = np.zeros(round(random.uniform(*PAUSE_SECONDS) * SAMPLE_RATE)), read_clip(whole(row["audio"]))
        pieces += [pause, wave]
        seconds += (len(pause) + len(wave)) / SAMPLE_RATE
        segments.append(
            {"audio": path, "offset": seconds - len(wave) / SAMPLE_RATE, "end": seconds, "text": row["text"]}
        )
    soundfile.write(path, np.concatenate(pieces), SAMPLE_RATE)
    return segments


def score(found: list, segments: list[dict]) -> tuple[int, np.ndarray]:
    """Return the word errors, and the distance from each true start or end to the nearest start or end found."""
    texts = (row["text"] for row in segments), (text for *_, text in found)
    words = jiwer.process_words(*(NORMALIZERS["default"](" ".join(it)).words for it in texts))
    true = np.array([(row["offset"], row["end"]) for row in segments])
    distances = np.abs(true[:, None] - np.array([segment[:2] for segment in found])).min(axis=1)
    return words.substitutions + words.deletions + words.insertions, distances.ravel()


def timestamps(given: argparse.Namespace) -> None:
    """Hold out each joined recording in turn, and transcribe it after training on the others."""
    random, recordings = np.random.default_rng(0), []
    # The test split comes last, and so goes into the first recording.
    rows = [row for split in ("train", "test") for row in random.permutation(read_rows(given.data, split))]
    while rows:
        recordings.append(join(rows, given.folder / f"{len(recordings)}.wav", random))
    whole_ones = [it for it in recordings if it[-1]["end"] >= RECORDING_SECONDS]
    keys = {"data.eval": "null", "data.columns.end": "end", "model.language": "en", "batch_size": 4, "warmup_steps": 5}
    # The recipe's larger adapters overfit so little speech. The settings were chosen on the second recording.
    keys["lora.targets"] = "[q_proj, v_proj]"
    stock, scores = transformers.pipeline("automatic-speech-recognition", given.model), defaultdict(list)
    for at, held_out in enumerate(whole_ones):
        wave = read_clip(whole(held_out[0]["audio"]))
        chunks = stock(wave, return_timestamps=True, generate_kwargs={"language": "en", "num_beams": 1})["chunks"]
        found = [(it["timestamp"][0], it["timestamp"][1] or held_out[-1]["end"], it["text"]) for it in chunks]
        scores["Before training"].append(score(found, held_out))
        others = [row for it in recordings if it is not held_out for row in it]
        keys["data.train"] = write_rows(given.folder / f"{at}.csv", others)
        for name, timed in (("with", True), ("without", False)):
            run = train(given, given.folder / f"{at}-{name}", keys | {"model.timestamps": timed})
            found = lowres.load(run).segments(wave, max_seconds=3600)  # whole, by its time tokens
            scores[f"Trained {name} timestamps"].append(score(found, held_out))
    words = sum(len(NORMALIZERS["default"](row["text"]).words.split()) for it in whole_ones for row in it)
    print(f"| | Errors in {words} words | By recording | Times within 0.5 s | Median | Largest |\n" + "|---" * 6 + "|")
    for name, own in scores.items():
        errors, misses = [count for count, _ in own], np.concatenate([it for _, it in own])
        times = f"{(misses <= 0.5).sum()} of {misses.size} | {np.median(misses):.2f} s | {misses.max():.2f} s"
        print(f"| {name} | {sum(errors)} | {', '.join(map(str, errors))} | {times} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["digits", "timestamps"])
    parser.add_argument("data", type=lambda name: Path(name).resolve())
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--profile", default="cpu")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    silence_transformers()
    {"digits": digits, "timestamps": timestamps}[given.experiment](given)


if __name__ == "__main__":
    main()
