"""A window-level Q-Former: learned queries attend to one short window of frames at a time."""

import math

import torch
from torch import Tensor, nn

from lowres.models.projectors.base import Projector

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
