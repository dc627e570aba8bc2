"""Conditional flow matching: from noise to the log-mel spectrogram of a clip, given its text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import WhisperFeatureExtractor

import lowres

MELS, SAMPLES_A_FRAME = 80, 160
NO_BYTE = 0


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[..., None] * torch.logspace(0, -4, math.ceil(width / 2), device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


class Velocity(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.width = width
        self.text = nn.Embedding(257, width)
        self.input = nn.Linear(MELS, width)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, max(1, width // 64), 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.output = nn.Linear(width, MELS)

    def forward(self, noisy: Tensor, time: Tensor, text: Tensor, padding: Tensor | None = None) -> Tensor:
        def placed(sequence: Tensor) -> Tensor:
            return sequence + sinusoids(torch.arange(sequence.shape[1], device=sequence.device), self.width)

        hidden = placed(self.input(noisy)) + sinusoids(1000 * time, self.width)[:, None]
        condition = placed(self.text(text))
        for layer in self.layers:
            hidden = layer(hidden, condition, tgt_key_padding_mask=padding, memory_key_padding_mask=text == NO_BYTE)
        return self.output(hidden)

    @torch.no_grad()
    def sample(self, text: str, frames: int, steps: int = 32) -> Tensor:
        """Generate a (frames, 80) spectrogram by Euler integration."""
        device = self.output.weight.device
        mel, condition = torch.randn(1, frames, MELS, device=device), as_bytes(text)[None].to(device)
        for time in torch.arange(steps, device=device) / steps:
            mel += self(mel, time[None], condition) / steps
        return mel[0]


def as_bytes(text: str) -> Tensor:
    return torch.tensor(list(text.encode())) + 1


class Flow(lowres.Task):
    def __init__(self, width: int = 128, layers: int = 2, max_text_bytes: int = 400) -> None:
        self.width, self.depth, self.max_text_bytes = width, layers, max_text_bytes
        self.log_mel = WhisperFeatureExtractor(feature_size=MELS)

    def build(self) -> nn.Module:
        return Velocity(self.width, self.depth)

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        length = len(example["text"].encode())
        if length > self.max_text_bytes:
            raise lowres.BadRowError(
                f"its text has {length} bytes; `task_args.max_text_bytes` is {self.max_text_bytes}"
            )
        if example["samples"] < self.log_mel.n_fft:
            raise lowres.BadRowError("the clip is shorter than a window, 25 ms")
        return example["samples"], length

    def largest(self, samples: int) -> tuple[int, ...]:
        return samples, self.max_text_bytes

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return example["samples"] // SAMPLES_A_FRAME

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        mels, noises, times = [], [], []
        for example in examples:
            features = self.log_mel(example["audio"], sampling_rate=16_000, padding="longest", truncation=False)
            mels.append(torch.tensor(features.input_features[0]).T)
            # The example's own seed gives it the same noise in any micro-batch, on any rank, and after a resume.
            generator = torch.Generator().manual_seed(example["seed"])
            noises.append(torch.randn(mels[-1].shape, generator=generator))
            times.append(torch.rand((), generator=generator))
        return {
            "mel": pad_sequence(mels, batch_first=True),
            "noise": pad_sequence(noises, batch_first=True),
            "padding": pad_sequence([torch.zeros(len(mel), dtype=torch.bool) for mel in mels], True, True),
            "time": torch.stack(times),
            "text": pad_sequence([as_bytes(example["text"]) for example in examples], True, NO_BYTE),
        }

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Tensor]:
        shape = count, sizes[0] // SAMPLES_A_FRAME, MELS
        return {
            "mel": torch.zeros(shape),
            "noise": torch.zeros(shape),
            "padding": torch.zeros(shape[:2], dtype=torch.bool),
            "time": torch.zeros(count),
            "text": torch.ones(count, sizes[1], dtype=torch.long),
        }

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        mel, noise, time, padding = batch["mel"], batch["noise"], batch["time"], batch["padding"]
        velocity = model(noise.lerp(mel, time[:, None, None]), time, batch["text"], padding)
        return (velocity.float() - (mel - noise)).square().mean(-1).masked_fill(padding, 0).sum()
