"""The schema of plan.json, which holds everything that a worker needs."""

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
    cached: int = 0  # the encoder's share of `total`, if the encoder cache replaces it in training


class Memory(Schema):
    """Predicted memory, per device except for `host_bytes`. Fields are None or empty if the step cannot be traced."""

    peak_bytes: int | None = None  # tensors only
    required_bytes: int | None = None  # with fragmentation, and the CUDA context and NCCL
    available_bytes: int
    host_bytes: int | None = None  # for all the workers of a node
    parts: dict[str, int] = Field(default={})  # a breakdown of `required_bytes`, in a training pass
    phases: dict[str, int] = Field(default={})  # the peak bytes of tensors in each phase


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
    # If this is None, micro-batches hold `micro_batch_size` examples, regardless of their sizes.
    budget: MemoryBudget | None = None
    probes: list[ProbeBatch] = Field(default=[])
    answers_at_a_time: int = 1  # on each rank, in evaluation
    clips_at_a_time: int = 1  # on each rank, while the encoder cache is filled
    only_evaluates: bool = False  # for `lowres eval`: evaluate the model of `init_from`, and train nothing
    may_checkpoint: bool = False  # the profile and the model allow checkpointing every layer after an OOM
    rejected: list[str] = Field(default=[])  # faster settings, and why they were not chosen
    advice: list[str] = Field(default=[])  # if it does not fit, changes that would make it fit
    steps: int | None  # None if planned with no data
    train_data: PlannedData | None
    eval_data: PlannedData | None
    cache_bytes: int | None = None  # on disk, for all of the data
    notes: list[str]
    data_notes: list[str] = Field(default=[])  # the subset of `notes` that is about the data
    stage: Stage
    record: ModelRecord

    def examples_used(self) -> Iterator[Example]:
        """Yield at least one example of each group that the stage uses. Less than one epoch may not use them all."""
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
