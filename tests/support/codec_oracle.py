"""The reference for a model that makes audio: the stock LM with a larger vocabulary, on the stock codec's codes."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
import transformers as hf

from tests.support import oracle, tiny
from tests.support.tiny_codec import CODEBOOK_SIZE, FRAME_SAMPLES, RATE, save_tiny_mimi

CODEBOOKS, FIRST = 3, 320
SPEAKER, TEXT, AUDIO, END, FIRST_CODE = range(FIRST, FIRST + 5)
SPEAKERS = ["ann", "bo", "ann", None]
ROWS = ".new_rows.block"


def save_assets(folder):
    save_tiny_mimi(folder / "mimi")
    rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    voiced = [
        {"audio": row["audio"], "response": row["response"], "speaker": SPEAKERS[at // 3]}
        for at, row in enumerate(rows)
    ]
    tiny.write_rows(folder / "voices.jsonl", voiced)


def keys(assets):
    """The changes that make `Project.stage` a model that makes audio."""
    unset = {"encoder": None, "projector": {"stack": 5}}
    return {
        "model": unset | {"codec": str(assets / "mimi"), "codebooks": CODEBOOKS},
        "train": ["llm"],
        "data": {"train": str(assets / "voices.jsonl")},
        "eval": {"samples": 0},
    }


@cache
def stock_codec(name):
    return hf.MimiModel.from_pretrained(name)


@cache
def stock_codes(codec, path):
    wave, rate = soundfile.read(path, dtype="float32")
    wave = soxr.resample(wave, rate, RATE)
    wave = torch.tensor(np.pad(wave, (0, -len(wave) % FRAME_SAMPLES)))
    return stock_codec(codec).encode(wave[None, None], num_quantizers=CODEBOOKS).audio_codes[0].T


def prompt_of(tokenizer, text, speaker):
    return [SPEAKER, *tokenizer(speaker or "").input_ids, TEXT, *tokenizer(text).input_ids, AUDIO]


def stock_lm(stage, start, tuning="lora", quantization=None):
    """Returns a function that gives the LM with the new rows as they are now, and the parameters by name."""
    own = {name: value.clone().requires_grad_() for name, value in start.items() if name.endswith(ROWS)}
    rest = {name: value for name, value in start.items() if name not in own}
    llm, _, named = oracle.stock_model(stage, rest, 8, tuning, quantization)
    layers = llm.get_input_embeddings(), llm.get_output_embeddings()
    pretrained = [layer.weight.requires_grad_(False) for layer in layers]
    by_side = sorted(own, key=lambda name: "lm_head" in name)  # there is one, if the two are tied
    llm.config.vocab_size = FIRST_CODE + CODEBOOKS * CODEBOOK_SIZE

    def grown():
        for layer, matrix, name in zip(layers, pretrained, (by_side[0], by_side[-1]), strict=True):
            del layer.weight
            layer.weight = torch.cat([matrix, own[name]])
        return llm

    return grown, {name: value for name, value in named.items() if name.startswith("llm.")} | own


def train(stage, start, *, tuning="lora", optimizer="sgd", quantization=None):
    tokenizer = hf.AutoTokenizer.from_pretrained(stage.model.llm)
    grown, named = stock_lm(stage, start, tuning, quantization)

    def read(manifest):
        examples = []
        for row in map(json.loads, Path(manifest).read_text().splitlines()):
            frames = stock_codes(stage.model.codec, Path(manifest).parent / row["audio"]).tolist()
            codes = [FIRST_CODE + at * CODEBOOK_SIZE + code for frame in frames for at, code in enumerate(frame)]
            examples.append((prompt_of(tokenizer, row["response"], row.get("speaker")), [*codes, END]))
        return examples

    def loss_of(examples):
        llm, total = grown(), 0
        for prompt, targets in examples:
            ids, labels = torch.tensor([prompt + targets]), torch.tensor([[-100] * len(prompt) + targets])
            total = total + llm(input_ids=ids, labels=labels).loss * len(targets)
        return total / sum(len(targets) for _, targets in examples)

    return oracle.loop(stage, start, named, read, loss_of, optimizer)


def greedy_sound(stage, weights, text, speaker, frames):
    """The likeliest valid token each time, without a KV cache, and then the stock decoder."""
    llm = stock_lm(stage, weights)[0]()
    ids, codes = prompt_of(hf.AutoTokenizer.from_pretrained(stage.model.llm), text, speaker), []
    with torch.no_grad():
        while len(codes) < frames * CODEBOOKS:
            first = FIRST_CODE + len(codes) % CODEBOOKS * CODEBOOK_SIZE
            valid = [*range(first, first + CODEBOOK_SIZE), *[END] * (bool(codes) and first == FIRST_CODE)]
            ids.append(valid[llm(input_ids=torch.tensor([ids])).logits[0, -1, valid].argmax()])
            if ids[-1] == END:
                break
            codes.append(ids[-1] - first)
        return stock_codec(stage.model.codec).decode(torch.tensor(codes).view(1, -1, CODEBOOKS).mT).audio_values[0, 0]
