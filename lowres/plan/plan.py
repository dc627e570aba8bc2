"""The schema of plan.json, which holds everything that a worker needs."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue

from lowres.config.schema import Schema
from lowres.config.settings import Quantization, Settings
from lowres.config.stage import Stage
from lowres.data.batching import MemoryBudget
from lowres.data.index import Example, Index
from lowres.data.order import count_steps, examples_used
from lowres.run.base_models import pinned
from lowres.run.changes import LENGTH_KEYS, changes_since
from lowres.run.folder import ModelRecord, RunFolder
from lowres.run.saved_model import SavedModel

# Under a profile that may stream, quantization is chosen if the exact settings take over this many times as long.
MAX_EXACT_SLOWDOWN = 2
# Keys of `disk_parts`.
CONVERTED_WEIGHTS = "converted weights"
ENCODER_CACHE = "encoder cache"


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
    host_available_bytes: int | None = None  # None if the host's memory is not known
    parts: dict[str, int] = Field(default={})  # a breakdown of `required_bytes`, in a training pass
    phases: dict[str, int] = Field(default={})  # the peak bytes of tensors in each phase

    @property
    def fits_device(self) -> bool:
        return (self.required_bytes or 0) <= self.available_bytes

    @property
    def fullest_phase(self) -> str:
        """The phase of a run that needs the most memory."""
        return max((name for name in self.phases if name != "generation"), key=self.phases.__getitem__)


class Time(Schema):
    """A predicted duration. The totals are None if the amount of data is not known."""

    step_seconds: float
    seconds: float | None = None
    low_seconds: float | None = None
    high_seconds: float | None = None
    steps: int | None = None
    parts: dict[str, float] = Field(default={})  # a breakdown of `seconds`


class Alternative(Schema):
    """The quantized settings that exact ones were chosen over, or the reverse."""

    summary: str
    quantization: Quantization
    host_bytes: int
    time: Time


class ProbeBatch(Schema):
    phase: Literal["training", "evaluation"]
    sizes: list[int]
    examples: int
    predicted_bytes: int


class PlannedData(Schema):
    index: str
    examples: int  # in an epoch
    fingerprint: str = ""
    recordings: list[str] = Field(default=[])  # for each manifest, the table of its audio files


class Plan(Settings):
    # 2 adds `compile`, `flash_attention` and `clips_at_a_time`; 3 adds `extends_run` and the data's `recordings`.
    # 4 adds `layer_streaming`, `deepspeed`, `time`, `alternative`, the disk, and `memory.host_available_bytes`.
    # 5 adds the stage's keys for Whisper, and `data.empty_responses`.
    # 6 adds `scored_by`, and the stage's keys for a held-out dev set, augmentation, scoring and new tokens.
    # 8 adds the stage's keys for a codec.
    format_version: Literal[1, 2, 3, 4, 5, 6, 7, 8] = 8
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
    scored_by: list[str] = Field(default=[])  # with `lowres eval --by`: the manifest's columns
    extends_run: bool = False  # with `--extend`: the run in the folder may have been shorter, and may have finished
    may_checkpoint: bool = False  # the profile and the model allow checkpointing every layer after an OOM
    rejected: list[str] = Field(default=[])  # faster settings, and why they were not chosen
    advice: list[str] = Field(default=[])  # if it does not fit, changes that would make it fit
    steps: int | None  # None if planned with no data
    train_data: PlannedData | None
    eval_data: PlannedData | None
    cache_bytes: int | None = None  # on disk, for all of the data
    disk_bytes: int | None = None
    disk_parts: dict[str, int] = Field(default={})  # a breakdown of `disk_bytes`
    time: Time | None = None  # None if the stage does not fit, or cannot be traced
    alternative: Alternative | None = None
    deepspeed: dict[str, JsonValue] = Field(default={})  # the profile's own options
    notes: list[str]
    data_notes: list[str] = Field(default=[])  # the subset of `notes` that is about the data
    stage: Stage
    record: ModelRecord

    def examples_used(self) -> Iterator[Example]:
        """Yield one example of each group that the stage uses. Less than one epoch may not use them all."""
        assert self.train_data
        indexes = (Index(Path(data.index)) for data in (self.train_data, self.eval_data) if data)
        return examples_used(self.stage, *indexes)

    def starting_from(self, parent: SavedModel | None) -> "Plan":
        """Return the plan with the checksum of `init_from`, which is only known once that stage has been trained."""
        contents = self.record.contents | ({"init_from": parent.checksum} if parent else {})
        return self.changed(record=self.record.changed(contents=contents))

    def changes_since(self, before: ModelRecord) -> dict[str, str]:
        """Describe each key whose change keeps this plan from going on with the run that saved `before`."""
        allowed = LENGTH_KEYS if self.extends_run and self._steps_beyond(before) >= 0 else ()
        return {key: text for key, text in changes_since(before, self.record, self.run).items() if key not in allowed}

    def is_longer_than(self, before: ModelRecord) -> bool:
        return self._steps_beyond(before) > 0

    def goes_on_from(self, final: ModelRecord) -> bool:
        """Whether this plan extends a finished run: it has more of what ended that run, patience or steps."""
        if final.stopped_by_patience:
            return self.extends_run and (self.stage.eval.patience or math.inf) > final.stopped_by_patience
        return self.extends_run and self.is_longer_than(final)

    def _steps_beyond(self, before: ModelRecord) -> int:
        if not (self.steps and self.train_data):
            return 0
        shorter = self.stage.changed(**{key: before.learnt.get(key) for key in LENGTH_KEYS})
        return self.steps - count_steps(shorter, self.train_data.examples)

    @property
    def pinned_stage(self) -> Stage:
        """The stage, with each Hub model at the commit that the run is made from."""
        return self.stage.changed(model=pinned(self.stage.model, self.record.contents))

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.stage.output_dir))

    @property
    def parent(self) -> RunFolder | None:
        return RunFolder.of(Path(self.stage.init_from)) if self.stage.init_from else None
