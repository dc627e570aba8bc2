"""Score a run of recipes/speak: it says the text of every test row, and two recognisers name the digit.

    python scripts/speak_results.py runs/stage1 train.jsonl test.jsonl

Rows with the same speaker and text get different seeds. The recordings and the codec's round trip are scored too.
"""

import argparse
from collections import Counter, defaultdict
from json import loads
from pathlib import Path

import numpy as np
import torch
from digit_recogniser import Recogniser, read_digits

import lowres
from lowres.models.codecs.registry import find_codec
from lowres.models.pretrained import silence_transformers
from lowres.run.saved_model import open_saved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    silence_transformers()
    torch.set_grad_enabled(False)
    recogniser, codec = (
        Recogniser(arguments.train),
        find_codec(open_saved(arguments.run.absolute(), print).record.model),
    )
    encoder, rate = codec.build_encoder(torch.device("cpu")), codec.sample_rate

    def round_trip(wave: np.ndarray) -> np.ndarray:
        return codec.decode(encoder.stock, encoder(torch.tensor(wave))).numpy()

    recordings, words = read_digits(arguments.test, rate)
    print("recordings:", recogniser.score(recordings, rate, words), flush=True)
    print("round trip:", recogniser.score(list(map(round_trip, recordings)), rate, words), flush=True)

    seen, texts = Counter[tuple[str | None, str]](), defaultdict(list)
    for row in map(loads, arguments.test.read_text().splitlines()):
        key = row.get("speaker"), row["response"]
        texts[key[0], arguments.first_seed + seen[key]].append(key[1])
        seen[key] += 1
    model, said = lowres.load(arguments.run), [word for group in texts.values() for word in group]
    spoken = [
        sound.samples
        for (speaker, seed), group in texts.items()
        for sound in model.speak(group, speaker=speaker, seed=seed)
    ]
    print("spoken:    ", recogniser.score(spoken, rate, said), flush=True)
    trained = {round_trip(wave).tobytes() for wave in read_digits(arguments.train, rate)[0]}
    print(f"copies:     {sum(wave.tobytes() in trained for wave in spoken)} have exactly the codes of a training clip")


if __name__ == "__main__":
    main()
