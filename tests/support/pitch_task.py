"""A task with every optional part. Tests copy this file, and edit the copy."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import lowres

WIDTH = 6


class Bands(nn.Module):
    """Like Mimi, it reads a length from a buffer, so it cannot be traced."""

    def __init__(self, window, weights):
        super().__init__()
        self.mix = nn.Linear(window, WIDTH)
        self.register_buffer("window", torch.tensor(window))
        if weights:
            self.mix.weight.data = torch.tensor(np.load(weights))

    def forward(self, wave):
        return self.mix(wave.unfold(0, int(self.window), int(self.window))).abs()


class Outside(nn.Module):
    """Like a session of another runtime: it has no weights that torch knows of."""

    def __init__(self, window, weights):
        super().__init__()
        self.window, self.mix = window, np.load(weights)

    def forward(self, wave):
        frames = wave.unfold(0, self.window, self.window).cpu().numpy()
        return torch.tensor(np.abs(frames @ self.mix.T))


class Front(lowres.FrontEnd):
    sample_rate = 8_000

    def __init__(self, window, weights, outside):
        self.window, self.weights, self.outside = window, weights, outside

    def build(self):
        return (Outside if self.outside else Bands)(self.window, self.weights)

    def shape(self, samples):
        return samples // self.window, WIDTH


class Pitch(lowres.Task):
    """Tells whether a row's text has `high` in it. Its first size is not a clip's samples."""

    export_formats = ("onnx", "plain-json")

    def __init__(self, window=80, weights=None, outside=False, gives="score"):
        self.front_end, self.gives = (window, weights, outside), gives

    def frozen_front_end(self):
        return Front(*self.front_end)

    def build(self):
        return nn.Sequential(nn.Dropout(0.5 * (self.gives == "text")), nn.Linear(WIDTH, 1))

    def sizes(self, example):
        return (example["frames"],)

    def largest(self, samples):
        return (samples // 160,)

    def count_targets(self, example):
        return example["frames"]

    def collate(self, examples):
        assert not any("audio" in it for it in examples)
        features = [it["features"] if "path" in it else torch.ones(it["frames"], WIDTH) for it in examples]
        labels = [torch.full((it["frames"],), float("high" in it["text"])) for it in examples]
        return pad_sequence(features, True), pad_sequence(labels, True, -1)

    def dummy_batch(self, sizes, count):
        return torch.zeros(count, sizes[0], WIDTH), torch.zeros(count, sizes[0])

    def loss(self, model, batch):
        features, labels = batch
        return ((model(features)[..., 0] - labels).square() * (labels >= 0)).sum()

    def generate(self, model, example):
        if example["frames"] < 10:
            raise lowres.BadRowError("it is too short to tell")
        scores = model(example["features"].to(model[1].weight.device))[:, 0]
        if self.gives == "text":
            return f"{example.get('text')}: {scores.mean():.5f}"
        return (scores, 100) if self.gives == "sound" else scores.mean()

    def export(self, model, folder, format):
        facts = {"format": format, "training": model.training, "weight": model[1].weight.tolist()}
        (folder / "model.json").write_text(json.dumps(facts))


class InFolders(Pitch):
    """A clip's text is its folder's name. Any other file has a line for each example, with its frames."""

    def examples(self, path):
        if path.is_dir():
            return [{"audio": file, "text": file.parent.name} for file in sorted(Path(path).rglob("*.wav"))]
        return [{"frames": int(line), "text": "low"} for line in path.read_text().split()]
