"""Find the builder of a trained model."""

from lowres.config.stage import LoraSpec, ModelSpec
from lowres.models.model_builder import ModelBuilder
from lowres.models.whisper.builder import WhisperBuilder, is_whisper
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord, TrainedEncoder

Builder = ModelBuilder | WhisperBuilder


def builder_of(record: ModelRecord) -> Builder:
    builder = make_builder(pinned(record.model, record.contents), record.lora, record.encoder)
    if isinstance(builder, ModelBuilder):
        builder.uses_generation_prompt = record.trained_on_generation_prompt
    return builder


def make_builder(spec: ModelSpec, lora: LoraSpec | None, encoder: TrainedEncoder | None) -> Builder:
    return (WhisperBuilder if is_whisper(spec) else ModelBuilder)(spec, lora, encoder)
