"""plan.json: all that a worker needs."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import Field

from lowres.config.schema import Schema
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.batching import MemoryBudget
from lowres.data.index import Example, Index
from lowres.data.order import steps_of
from lowres.run.folder import ModelRecord, RunFolder


class ParameterCounts(Schema):
    trainable: int
    total: int
    cached: int = 0  # of the total: the encoder's, if it is off the device in training


class Memory(Schema):
    """Per device, but for `host_bytes`. None or empty where the step could not be traced."""

    peak_bytes: int | None = None  # tensors
    required_bytes: int | None = None  # with fragmentation, and the CUDA context and NCCL
    available_bytes: int
    host_bytes: int | None = None  # for all the workers of a node
    parts: dict[str, int] = Field(default={})  # of `required_bytes`, in a training pass
    phases: dict[str, int] = Field(default={})  # the peak of tensors in each


class ProbeBatch(Schema):
    phase: Literal["training", "evaluation"]
    sizes: list[int]
    examples: int
    predicted_bytes: int


class PlannedData(Schema):
    index: str
    examples: int  # in an epoch
    fingerprint: str = ""


class Plan(Settings):
    format_version: Literal[1, 2] = 2  # 2 adds `compile`, `flash_attention` and `clips_at_a_time`
    profile: str
    fits: bool | None = None
    parameters: ParameterCounts
    memory: Memory
    # With None, micro-batches hold `micro_batch_size` examples whatever their sizes.
    budget: MemoryBudget | None = None
    probes: list[ProbeBatch] = Field(default=[])
    answers_at_a_time: int = 1  # on each rank, in evaluation
    clips_at_a_time: int = 1  # on each rank, as the encoder cache is filled
    only_evaluates: bool = False  # `init_from`, for `lowres eval`
    may_checkpoint: bool = False  # the profile and the model allow every layer to be, if memory runs out
    rejected: list[str] = Field(default=[])  # faster ways, and why they were not taken
    advice: list[str] = Field(default=[])  # if it does not fit, changes with which it would
    steps: int | None  # None if planned with no data
    train_data: PlannedData | None
    eval_data: PlannedData | None
    cache_bytes: int | None = None  # on disk, for all of the data
    notes: list[str]
    data_notes: list[str] = Field(default=[])  # those of them that are about the rows
    stage: Stage
    record: ModelRecord

    def examples_used(self) -> Iterator[Example]:
        """At least one of each group that the stage meets. One that ends inside its first epoch does not meet all."""
        assert self.train_data
        assert self.steps
        index = Index(Path(self.train_data.index))
        if self.steps * self.stage.batch_size >= len(index):
            yield from index.one_of_each_group()
        else:
            yield from chain.from_iterable(map(index.take, steps_of(self.stage, index)))
        if self.eval_data:
            yield from Index(Path(self.eval_data.index)).one_of_each_group()

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.stage.output_dir))

    @property
    def parent(self) -> RunFolder | None:
        return RunFolder.of_finished(Path(self.stage.init_from)) if self.stage.init_from else None
