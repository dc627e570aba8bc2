"""Run the last layer's MLP only at the positions that predict a target. Nothing reads its other outputs."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import embedding

from lowres.engines.base import VARIANT
from lowres.models.checkpointing import transformer_layers


class LastMlp:
    """Hooks that limit the last MLP to `places`. Keep that unchanged until backward ends: a layer may be recomputed."""

    def __init__(self, llm: Any) -> None:
        self.places: Tensor | None = None  # None runs the MLP at every position
        self._shape = (0, 0)
        layers = transformer_layers(llm)
        if mlp := getattr(layers[-1], "mlp", None):
            mlp.register_forward_pre_hook(self._gather)
            mlp.register_forward_hook(self._scatter)
            setattr(layers[-1], VARIANT, "last")

    def _gather(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if self.places is None:
            return None
        (hidden,) = inputs
        self._shape = hidden.shape[0], hidden.shape[1]
        return embedding(self.places, hidden.flatten(0, 1))[None]

    def _scatter(self, _: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        if self.places is None:
            return None
        (rows, length), width = self._shape, output.shape[-1]
        return output.new_zeros(rows * length, width).index_put((self.places,), output[0]).view(rows, length, -1)
