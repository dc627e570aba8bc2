"""The projectors, by `model.projector.type`."""

from lowres.models.projectors.base import Projector
from lowres.models.projectors.qformer import QFormerProjector
from lowres.models.projectors.stacked import LinearProjector, MlpProjector

PROJECTORS: dict[str, type[Projector]] = {
    "linear": LinearProjector,
    "mlp": MlpProjector,
    "qformer": QFormerProjector,
}
