"""Load a trained model of any kind."""

from lowres.config.settings import Settings
from lowres.inference.audio_llm import TrainedAudioLlm
from lowres.inference.codec_lm import TrainedCodecLm
from lowres.inference.model import TrainedModel
from lowres.inference.whisper import TrainedWhisper
from lowres.models.builders import builder_of
from lowres.models.codec_lm import CodecLmBuilder
from lowres.models.whisper.builder import WhisperBuilder
from lowres.run.folder import ModelRecord
from lowres.run.saved_model import SavedModel


def load_model(record: ModelRecord, weights: SavedModel | None, settings: Settings) -> TrainedModel | TrainedCodecLm:
    if isinstance(builder := builder_of(record), CodecLmBuilder):
        return TrainedCodecLm(builder, record, weights, settings)
    if isinstance(builder, WhisperBuilder):
        return TrainedWhisper(builder, record, weights, settings)
    return TrainedAudioLlm(builder, record, weights, settings)
