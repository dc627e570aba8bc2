"""Find a stage's codec."""

from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.codecs.base import Codec
from lowres.models.codecs.mimi import Mimi
from lowres.models.pretrained import source_of

CODECS = (Mimi,)


def find_codec(spec: ModelSpec) -> Codec:
    source = source_of(spec, "codec")
    config = source.config()
    for kind in CODECS:
        if config.model_type in kind.model_types:
            return kind(source, config, spec.codebooks)
    supported = ", ".join(name for kind in CODECS for name in kind.model_types)
    raise LowresError(
        f"{source.name} is a `{config.model_type}` model, which is not a supported codec",
        key=source.key,
        fix=f"use a model of one of these types: {supported}; for example, kyutai/mimi",
    )
