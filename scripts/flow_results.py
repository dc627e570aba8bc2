"""Score the sound of a run of recipes/flow on spoken digits, beside the recordings and the codec's own sound.

    python scripts/flow_results.py RUN train.jsonl test.jsonl

The flow gets each test clip without its text. train.jsonl is for fitting the recogniser.
"""

import argparse
import json
from pathlib import Path

import torch
from digit_recogniser import Recogniser, read_digits
from transformers import MimiModel

import lowres
from lowres.run.folder import RunFolder
from lowres.run.moved import stored_stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("run", "train", "test"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    flow, stage = lowres.load(arguments.run, cpu=True, trust_remote_code=True), stored_stage(RunFolder(arguments.run))
    assert stage
    mimi = MimiModel.from_pretrained(str(stage.task_args.get("codec", "kyutai/mimi")))
    recogniser, rate = Recogniser(arguments.train), mimi.config.sampling_rate
    waves, words = read_digits(arguments.test, rate)
    print("recordings:", recogniser.score(waves, rate, words), flush=True)
    with torch.no_grad():
        codes = [mimi.encode(torch.tensor(wave)[None, None]).audio_codes for wave in waves]
        for name, codebooks in (("all codebooks", None), ("first codebook", 1)):
            decoded = (mimi.decode(it[:, :codebooks]).audio_values[0, 0].numpy() for it in codes)
            sounds = [sound[: len(wave)] for sound, wave in zip(decoded, waves, strict=True)]
            print(f"{name}:", recogniser.score(sounds, rate, words), flush=True)
    rows = map(json.loads, arguments.test.read_text().splitlines())
    sounds = [samples for samples, _ in flow.generate([arguments.test.parent / row["audio"] for row in rows])]
    print("flow:", recogniser.score(sounds, rate, words))


if __name__ == "__main__":
    main()
