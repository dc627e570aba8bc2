"""What the composed model needs from a projector."""

from typing import ClassVar

from torch import Tensor, nn
from torch.nn.functional import pad


class Projector(nn.Module):
    """Maps (batch, frames, width) to one LLM token for every `stack` frames, reading one window of them at a time."""

    tokens_per_window: ClassVar[int] = 1

    def __init__(self, encoder_width: int, llm_width: int, stack: int) -> None:
        super().__init__()
        self.window = self.tokens_per_window * stack

    def in_windows(self, frames: Tensor) -> Tensor:
        """(batch, windows, window, width). Zeros fill the last window."""
        if missing := -frames.shape[1] % self.window:
            frames = pad(frames, (0, 0, 0, missing))
        return frames.unflatten(1, (-1, self.window))
