"""Projectors that join neighbouring frames end to end, and map each group to one token."""

from torch import Tensor, nn
from torch.nn.functional import gelu

from lowres.models.projectors.base import Projector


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
