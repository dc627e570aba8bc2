"""The task that a stage asks for."""

from typing import Any

from lowres.config.run_folder import OwnEncoder
from lowres.config.stage import LoraSpec, Stage
from lowres.tasks.protocol import TaskProtocol


def open_task(stage: Stage, lora: LoraSpec | None = None, encoder: OwnEncoder | None = None) -> TaskProtocol[Any]:
    if stage.task:
        from lowres.tasks.own.adapter import OwnTask

        return OwnTask(stage)
    from lowres.tasks.audio_llm import AudioLlmTask  # which imports peft, and much of transformers

    return AudioLlmTask(stage, lora, encoder)
