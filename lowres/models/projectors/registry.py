"""A projector maps (batch, frames, width) to at least one LLM token for every `stack` frames."""

from collections.abc import Callable

from torch import nn

from lowres.models.projectors.qformer import QFormerProjector
from lowres.models.projectors.stacked import LinearProjector, MlpProjector

PROJECTORS: dict[str, Callable[[int, int, int], nn.Module]] = {
    "linear": LinearProjector,
    "mlp": MlpProjector,
    "qformer": QFormerProjector,
}
