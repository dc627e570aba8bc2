"""Create the task that a stage asks for."""

from typing import TYPE_CHECKING, Any

from lowres.config.stage import LoraSpec, Stage
from lowres.run.folder import LabelSummary, ModelRecord, TrainedEncoder
from lowres.tasks.protocol import TaskProtocol

if TYPE_CHECKING:
    from lowres.tasks.audio_llm.task import AudioLlmTask
    from lowres.tasks.codec_lm.task import CodecLmTask
    from lowres.tasks.whisper.task import WhisperTask


def open_task(
    stage: Stage,
    lora: LoraSpec | None = None,
    encoder: TrainedEncoder | None = None,
    labels: LabelSummary | None = None,
) -> TaskProtocol[Any]:
    if stage.task:
        from lowres.tasks.user.adapter import UserTask

        return UserTask(stage)
    return open_built_in(stage, lora, encoder, labels)


def reopen_task(stage: Stage, record: ModelRecord) -> TaskProtocol[Any]:
    """Create the task of a run that has been planned."""
    return open_task(stage, record.lora, record.encoder, record.labels)


def open_built_in(
    stage: Stage,
    lora: LoraSpec | None = None,
    encoder: TrainedEncoder | None = None,
    labels: LabelSummary | None = None,
) -> "AudioLlmTask | WhisperTask | CodecLmTask":
    # These are slow: they import peft and much of transformers.
    if stage.model.codec:
        from lowres.tasks.codec_lm.task import CodecLmTask

        return CodecLmTask(stage, lora)
    from lowres.models.whisper.builder import is_whisper
    from lowres.tasks.audio_llm.task import AudioLlmTask
    from lowres.tasks.whisper.task import WhisperTask

    return WhisperTask(stage, lora, encoder, labels) if is_whisper(stage.model) else AudioLlmTask(stage, lora, encoder)
