"""The projectors, which map encoder frames to LLM tokens."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, silu
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class Projector(nn.Module):
    """Maps (batch, frames, width) to one LLM token for every `stack` frames, reading one window of them at a time."""

    tokens_per_window: ClassVar[int] = 1

    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__()
        self.window = self.tokens_per_window * stack

    def in_windows(self, frames: Tensor) -> Tensor:
        """Split frames into (batch, windows, window, width). The last window is padded with zeros."""
        if missing := -frames.shape[1] % self.window:
            frames = pad(frames, (0, 0, 0, missing))
        return frames.unflatten(1, (-1, self.window))


class LinearProjector(Projector):
    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__(encoder_width, llm_width, stack)
        self.output = nn.Linear(encoder_width * stack, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.output(self.in_windows(frames).flatten(2))


class MlpProjector(Projector):
    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__(encoder_width, llm_width, stack)
        self.hidden = nn.Linear(encoder_width * stack, llm_width)
        self.output = nn.Linear(llm_width, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.output(gelu(self.hidden(self.in_windows(frames).flatten(2))))


class UltravoxProjector(Projector):
    """The projector of Ultravox 0.5, which vLLM and llama.cpp implement. Its tensors have Ultravox's names."""

    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__(encoder_width, llm_width, stack)
        self.ln_pre = LlamaRMSNorm(encoder_width * stack, eps=1e-6)
        self.linear_1 = nn.Linear(encoder_width * stack, 2 * llm_width, bias=False)
        self.ln_mid = LlamaRMSNorm(llm_width, eps=1e-6)
        self.linear_2 = nn.Linear(llm_width, llm_width, bias=False)
        for norm in (self.ln_pre, self.ln_mid):
            nn.init.constant_(norm.weight, 0.4)  # Ultravox's `norm_init`

    def forward(self, frames: Tensor) -> Tensor:
        values, gate = self.linear_1(self.ln_pre(self.in_windows(frames).flatten(2))).chunk(2, dim=-1)
        return self.linear_2(self.ln_mid(values * silu(gate)))


QUERIES = 3
LAYERS = 2
HEAD_WIDTH = 64
INITIAL_DEVIATION = 0.02


class QFormerProjector(Projector):
    tokens_per_window = QUERIES

    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__(encoder_width, llm_width, stack)
        self.queries = nn.Parameter(torch.randn(QUERIES, encoder_width) * INITIAL_DEVIATION)
        self.positions = nn.Parameter(torch.randn(self.window, encoder_width) * INITIAL_DEVIATION)
        heads = encoder_width // math.gcd(encoder_width, HEAD_WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                encoder_width, heads, 4 * encoder_width, dropout=0.0, activation="gelu", batch_first=True
            )
            for _ in range(LAYERS)
        )
        self.output = nn.Linear(encoder_width, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        windows = self.in_windows(frames).flatten(0, 1) + self.positions
        hidden = self.queries.repeat(len(windows), 1, 1)
        for layer in self.layers:
            hidden = layer(hidden, windows)
        return self.output(hidden).reshape(len(frames), -1, self.output.out_features)


PROJECTORS: dict[str, type[Projector]] = {
    "linear": LinearProjector,
    "mlp": MlpProjector,
    "qformer": QFormerProjector,
    "ultravox": UltravoxProjector,
}
