"""Find the builder of a trained model."""

from lowres.models.model_builder import ModelBuilder
from lowres.models.whisper.builder import WhisperBuilder, is_whisper
from lowres.run.base_models import pinned
from lowres.run.folder import ModelRecord

Builder = ModelBuilder | WhisperBuilder


def builder_of(record: ModelRecord) -> Builder:
    spec = pinned(record.model, record.contents)
    return (WhisperBuilder if is_whisper(spec) else ModelBuilder)(spec, record.lora, record.encoder)
