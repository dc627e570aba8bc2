"""Conditional flow matching: from Mimi's first codebook to its continuous latents, and through its decoder to sound."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import MimiConfig, MimiModel

import lowres

LATENT_SCALE = 4  # brings Mimi's latents to about the variance of the noise
TEXT_DROPOUT = 0.2  # so that a model that is given text also works without it
NO_BYTE = 0


class Latents(nn.Module):
    """Gives each frame's vector from the first codebook, and then the latent that the other codebooks would round."""

    def __init__(self, codec: str) -> None:
        super().__init__()
        mimi: Any = MimiModel.from_pretrained(codec, dtype=torch.float32)
        self.encoder, self.first = mimi.encoder, mimi.quantizer.semantic_residual_vector_quantizer
        self.projection = mimi.quantizer.acoustic_residual_vector_quantizer.input_proj

    def forward(self, wave: Tensor) -> Tensor:
        hidden = self.encoder(wave[None, None]).latents
        first = self.first.layers[0].decode(self.first.encode(hidden)[0])
        return torch.cat([first, LATENT_SCALE * self.projection(hidden)], 1)[0].T


class MimiFrontEnd(lowres.FrontEnd):
    def __init__(self, codec: str) -> None:
        config: Any = MimiConfig.from_pretrained(codec)
        self.codec, self.sample_rate = codec, config.sampling_rate
        self.frame_samples, self.latent_width = config.frame_size, config.codebook_dim

    def build(self) -> nn.Module:
        return Latents(self.codec)

    def shape(self, samples: int) -> tuple[int, int]:
        return math.ceil(samples / self.frame_samples), 2 * self.latent_width


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[..., None] * torch.logspace(0, -4, math.ceil(width / 2), device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


class Denoiser(nn.Module):
    """Predicts the clean latents. To predict the velocity, it would have to be wide enough to carry the noise."""

    def __init__(self, latent_width: int, width: int, layers: int, *, reads_text: bool) -> None:
        super().__init__()
        self.width = width
        self.text = nn.Embedding(257, width) if reads_text else None
        self.first = nn.Conv1d(latent_width, width, 3, padding=1)
        self.noisy = nn.Linear(latent_width, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, max(1, width // 64), 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, latent_width))

    def forward(self, noisy: Tensor, time: Tensor, first: Tensor, text: Tensor, padding: Tensor) -> Tensor:
        def placed(sequence: Tensor) -> Tensor:
            return sequence + sinusoids(torch.arange(sequence.shape[1], device=sequence.device), self.width)

        hidden = placed(self.noisy(noisy) + self.first(first.mT).mT) + sinusoids(1000 * time, self.width)[:, None]
        if self.text:
            hidden, padding = torch.cat([hidden, placed(self.text(text))], 1), torch.cat([padding, text == NO_BYTE], 1)
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=padding)
        return self.output(hidden[:, : noisy.shape[1]])


class Flow(lowres.Task):
    def __init__(
        self, codec: str = "kyutai/mimi", width: int = 128, layers: int = 2, max_text_bytes: int = 0, steps: int = 8
    ) -> None:
        """With `max_text_bytes` above 0, a row's text is a second condition. `steps` is for `generate`."""
        if steps < 1:
            raise lowres.LowresError(
                f"`task_args.steps` cannot be {steps}", key="task_args.steps", fix="give 1 or more"
            )
        self.width, self.depth, self.max_text_bytes, self.steps = width, layers, max_text_bytes, steps
        self.front_end = MimiFrontEnd(codec)

    def frozen_front_end(self) -> lowres.FrontEnd:
        return self.front_end

    def build(self) -> nn.Module:
        return Denoiser(self.front_end.latent_width, self.width, self.depth, reads_text=self.max_text_bytes > 0)

    def text_of(self, example: Mapping[str, Any]) -> Tensor:
        text = example.get("text", "").encode() if self.max_text_bytes else b""
        if len(text) > self.max_text_bytes:
            limit = f"`task_args.max_text_bytes` is {self.max_text_bytes}"
            raise lowres.BadRowError(f"its text has {len(text)} bytes; {limit}")
        return torch.tensor([1 + byte for byte in text] or [NO_BYTE])

    def sizes(self, example: Mapping[str, Any]) -> tuple[int, ...]:
        return example["samples"], len(self.text_of(example))

    def largest(self, samples: int) -> tuple[int, ...]:
        return samples, max(1, self.max_text_bytes)

    def count_targets(self, example: Mapping[str, Any]) -> int:
        return example["frames"]

    def drawn(self, example: Mapping[str, Any]) -> dict[str, Tensor]:
        """The example's own seed gives it the same noise in any micro-batch, on any rank, and after a resume."""
        first, latents = example["features"].chunk(2, 1)
        generator = torch.Generator().manual_seed(example["seed"])
        noise, (time, chance) = torch.randn(first.shape, generator=generator), torch.rand(2, generator=generator)
        text = self.text_of(example) * (chance >= TEXT_DROPOUT)
        real = torch.ones(len(first), dtype=torch.bool)
        return {"first": first, "latents": latents, "noise": noise, "time": time[None], "text": text, "real": real}

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        drawn = [self.drawn(example) for example in examples]
        return {name: pad_sequence([it[name] for it in drawn], batch_first=True) for name in drawn[0]}

    def dummy_batch(self, sizes: tuple[int, ...], count: int) -> dict[str, Tensor]:
        shape = self.front_end.shape(math.ceil(sizes[0] * self.front_end.sample_rate / 16_000))
        return self.collate([{"features": torch.zeros(shape), "text": "a" * sizes[1], "seed": 0}] * count)

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        latents, time, real = batch["latents"], batch["time"][:, 0], batch["real"]
        noisy = batch["noise"].lerp(latents, time[:, None, None])
        predicted = model(noisy, time, batch["first"], batch["text"], ~real)
        return ((predicted.float() - latents).square().mean(-1) * real).sum()

    @cached_property
    def mimi(self) -> Any:
        return MimiModel.from_pretrained(self.front_end.codec, dtype=torch.float32)

    def decode(self, first: Tensor, latents: Tensor) -> Tensor:
        """Turn the two halves of a clip's features into sound."""
        quantizer = self.mimi.to(first.device).quantizer
        hidden = quantizer.semantic_residual_vector_quantizer.output_proj(first.T[None])
        hidden += quantizer.acoustic_residual_vector_quantizer.output_proj(latents.T[None] / LATENT_SCALE)
        return self.mimi.decoder(hidden).audio_values[0, 0]

    def generate(self, model: Any, example: Mapping[str, Any]) -> tuple[Tensor, int]:
        """Integrate from noise by Euler's method. Of the clip, it uses only the first codebook."""
        device, rate = model.noisy.weight.device, self.front_end.sample_rate
        first, text = example["features"].chunk(2, 1)[0][None].to(device), self.text_of(example)[None].to(device)
        latents = torch.randn(first.shape, generator=torch.Generator().manual_seed(example["seed"])).to(device)
        padding = torch.zeros(first.shape[:2], dtype=torch.bool, device=device)
        for step in range(self.steps):
            time = torch.full((1,), step / self.steps, device=device)
            # The velocity is (predicted - latents) / (1 - time).
            latents = latents.lerp(model(latents, time, first, text, padding), 1 / (self.steps - step))
        return self.decode(first[0], latents[0])[: math.ceil(example["samples"] * rate / 16_000)], rate
