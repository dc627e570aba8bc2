"""Find the builder of a trained model."""

from lowres.config.stage import LoraSpec, ModelSpec
from lowres.models.codec_lm import CodecLmBuilder
from lowres.models.model_builder import ModelBuilder
from lowres.models.whisper.builder import WhisperBuilder, is_whisper
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord, TrainedEncoder

Builder = ModelBuilder | WhisperBuilder  # of a model that listens
AnyBuilder = Builder | CodecLmBuilder


def builder_of(record: ModelRecord) -> AnyBuilder:
    spec = pinned(record.model, record.contents)
    if spec.codec:
        return CodecLmBuilder(spec, record.lora)
    builder = make_builder(spec, record.lora, record.encoder)
    if isinstance(builder, ModelBuilder):
        builder.uses_generation_prompt = record.trained_on_generation_prompt
    return builder


def make_builder(spec: ModelSpec, lora: LoraSpec | None, encoder: TrainedEncoder | None) -> Builder:
    return (WhisperBuilder if is_whisper(spec) else ModelBuilder)(spec, lora, encoder)
