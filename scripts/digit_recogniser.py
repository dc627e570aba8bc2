"""Two recognisers of spoken digits, for scoring generated sound. Both run on facebook/wav2vec2-base-960h.

`stock` is that model unchanged: it picks the digit whose spelling has the highest CTC likelihood. `fitted` is a linear
classifier on its middle layer, fitted to every third real training recording; it suits these 8 kHz clips better.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soxr
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCTC, AutoProcessor

from lowres.data.audio import SAMPLE_RATE, read_clip, whole

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_MODEL, _LAYER, _RIDGE = "facebook/wav2vec2-base-960h", 7, 100.0


def read_digits(manifest: Path, rate: int = SAMPLE_RATE, every: int = 1) -> tuple[list[np.ndarray], list[str]]:
    """Return the recordings of a JSONL manifest, and their words."""
    rows = [json.loads(line) for line in manifest.read_text().splitlines()[::every]]
    return [read_clip(whole(manifest.parent / it["audio"]), rate) for it in rows], [it["response"] for it in rows]


class Recogniser:
    def __init__(self, training_manifest: Path) -> None:
        self._processor, self._model = AutoProcessor.from_pretrained(_MODEL), AutoModelForCTC.from_pretrained(_MODEL)
        self._spellings = [torch.tensor(self._processor.tokenizer(f"{it.upper()} ").input_ids) for it in DIGITS]
        waves, words = read_digits(training_manifest, every=3)
        features = torch.stack([self._listen(wave)[1] for wave in waves])
        self._mean, self._scale = features.mean(0), features.std(0)
        features = (features - self._mean) / self._scale
        labels = functional.one_hot(torch.tensor([DIGITS.index(word) for word in words])).float()
        gram = features @ features.T + _RIDGE * torch.eye(len(features))
        self._weights = features.T @ torch.linalg.solve(gram, labels - labels.mean(0))

    @torch.no_grad()
    def _listen(self, wave: np.ndarray) -> tuple[Tensor, Tensor]:
        padded = np.pad(wave, SAMPLE_RATE // 5)
        inputs = self._processor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
        outputs = self._model(inputs, output_hidden_states=True)
        hidden = outputs.hidden_states[_LAYER][0]
        return outputs.logits[0].log_softmax(-1), torch.cat([hidden.mean(0), hidden.amax(0)])

    def recognise(self, wave: np.ndarray, rate: int) -> dict[str, str]:
        """Return the digit that each recogniser hears."""
        scores, features = self._listen(soxr.resample(wave, rate, SAMPLE_RATE))
        losses = [functional.ctc_loss(scores, it, [len(scores)], [len(it)], reduction="sum") for it in self._spellings]
        fitted = (features - self._mean) / self._scale @ self._weights
        return {"stock": DIGITS[int(np.argmin(losses))], "fitted": DIGITS[int(fitted.argmax())]}

    def score(self, waves: Sequence[np.ndarray], rate: int, words: Sequence[str]) -> str:
        """Say how many of these clips each recogniser gets right."""
        heard = [self.recognise(wave, rate) for wave in waves]
        right = {name: sum(it[name] == word for it, word in zip(heard, words, strict=True)) for name in heard[0]}
        return ", ".join(f"{name} {count}/{len(words)} ({count / len(words):.0%})" for name, count in right.items())
