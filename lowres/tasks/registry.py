"""Create the task that a stage asks for."""

from typing import Any

from lowres.config.stage import LoraSpec, Stage
from lowres.run.folder import TrainedEncoder
from lowres.tasks.protocol import TaskProtocol


def open_task(stage: Stage, lora: LoraSpec | None = None, encoder: TrainedEncoder | None = None) -> TaskProtocol[Any]:
    if stage.task:
        from lowres.tasks.user.adapter import UserTask

        return UserTask(stage)
    from lowres.tasks.audio_llm.task import AudioLlmTask  # slow: it imports peft and much of transformers

    return AudioLlmTask(stage, lora, encoder)
