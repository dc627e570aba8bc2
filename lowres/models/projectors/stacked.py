"""Projectors that join neighbouring frames end to end, and map each group to one token."""

from torch import Tensor, nn
from torch.nn.functional import gelu, pad


def in_groups(frames: Tensor, size: int) -> Tensor:
    """(batch, time, width) to (batch, groups, size, width). Zeros fill the last group."""
    return pad(frames, (0, 0, 0, -frames.shape[1] % size)).unflatten(1, (-1, size))


class LinearProjector(nn.Module):
    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__()
        self.stack = stack
        self.output = nn.Linear(encoder_width * stack, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.output(in_groups(frames, self.stack).flatten(2))


class MlpProjector(nn.Module):
    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__()
        self.stack = stack
        self.hidden = nn.Linear(encoder_width * stack, llm_width)
        self.output = nn.Linear(llm_width, llm_width)

    def forward(self, frames: Tensor) -> Tensor:
        return self.output(gelu(self.hidden(in_groups(frames, self.stack).flatten(2))))
