"""plan.json: all that a worker needs."""

from pathlib import Path
from typing import Literal

from lowres.config.run_folder import ModelRecord, RunFolder
from lowres.config.schema import Schema
from lowres.config.settings import Settings
from lowres.config.stage import Stage


class ParameterCounts(Schema):
    trainable: int
    total: int


class Memory(Schema):
    """Per device. None where it is not predicted."""

    peak_bytes: int | None = None
    required_bytes: int | None = None
    available_bytes: int


class PlannedData(Schema):
    index: str
    examples: int


class Plan(Settings):
    format_version: Literal[1] = 1
    profile: str
    fits: bool | None = None
    parameters: ParameterCounts
    memory: Memory
    steps: int
    train_data: PlannedData
    eval_data: PlannedData | None
    notes: list[str]
    stage: Stage
    record: ModelRecord

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.stage.output_dir))

    @property
    def parent(self) -> RunFolder | None:
        return RunFolder.of_finished(Path(self.stage.init_from)) if self.stage.init_from else None
