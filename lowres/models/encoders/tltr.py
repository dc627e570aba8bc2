"""LTU-AS's time and layer-wise transformer, under the names that its checkpoints use."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_layers import GradientCheckpointingLayer


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    split = (states.unflatten(2, (heads, -1)).transpose(1, 2) for states in (query, key, value))
    return scaled_dot_product_attention(*split).transpose(1, 2).flatten(2)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.out(attend(self.query(hidden), self.key(hidden), self.value(hidden), self.heads))


class _Block(GradientCheckpointingLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_ln, self.attn = nn.LayerNorm(width), _Attention(width, heads)
        self.mlp_ln = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.attn_ln(hidden))
        return hidden + self.mlp(self.mlp_ln(hidden))


class Tltr(nn.Module):
    def __init__(self, layers: int, times: int, width: int) -> None:
        super().__init__()
        self._shape = times, layers, width
        self.time_tr, self.layer_tr = _Block(width, 1), _Block(width, 8)

    def forward(self, frames: Tensor) -> Tensor:
        """(clips x times, layers x width) to (clips x times, width)"""
        times, layers, width = self._shape
        by_layer = frames.view(-1, times, layers, width).transpose(1, 2).reshape(-1, times, width)
        by_time = self.time_tr(by_layer).view(-1, layers, times, width).transpose(1, 2).reshape(-1, layers, width)
        return self.layer_tr(by_time).mean(1)
