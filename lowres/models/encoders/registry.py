"""Find the family of a stage's encoder."""

from lowres.config.stage import ModelSpec
from lowres.errors import LowresError
from lowres.models.encoders.base import EncoderFamily
from lowres.models.encoders.w2v_bert import W2vBert
from lowres.models.encoders.wav2vec2 import Wav2Vec2
from lowres.models.encoders.whisper import Whisper
from lowres.models.pretrained import source_of

FAMILIES: tuple[type[Whisper | Wav2Vec2 | W2vBert], ...] = (Whisper, Wav2Vec2, W2vBert)


def find_encoder(spec: ModelSpec) -> EncoderFamily:
    source = source_of(spec, "encoder")
    config = source.config()
    for family in FAMILIES:
        if config.model_type in family.model_types:
            return family(source, config, spec)
    supported = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise LowresError(
        f"{source.name} is a `{config.model_type}` model, which is not a supported audio encoder",
        key=source.key,
        fix=f"use a model of one of these types: {supported}",
    )
