"""The files of a stage's `output_dir`, and the record that is saved beside its trained weights."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from lowres.config.schema import Schema, dumped_if_set
from lowres.config.settings import Dtype, Quantization
from lowres.config.stage import LoraSpec, ModelSpec, SpeechTask
from lowres.errors import LowresError
from lowres.files.locations import shown

FORMAT_VERSION = 1
PLAN_FILE = "plan.json"
ACCELERATE_FILE = "accelerate.yaml"
DEEPSPEED_FILE = "deepspeed.json"
WEIGHTS_FILE = "weights.safetensors"
RECORD_FILE = "model.json"
BEST_FILE = "best.json"
CHECKPOINT_NAME = r"step-[1-9]\d*"
_SET_ASIDE = "set-aside"

Shapes = dict[str, tuple[int, ...]]
M = TypeVar("M", bound=BaseModel)


class DamagedError(LowresError):
    def __init__(self, path: Path, reason: str) -> None:
        fix = "restore it from a copy, or train that stage again"
        super().__init__(f"missing or damaged ({reason})", where=shown(path), fix=fix)


class TrainedEncoder(Schema):
    """An encoder that a run has trained. Its outputs cannot be cached, because it has tensors of its own."""

    lora: LoraSpec | None = None


class LabelSummary(Schema):
    """What Whisper's training labels held. Decoding follows it."""

    languages: list[str]  # the codes of Whisper's language tokens
    tasks: list[SpeechTask]
    suppressed_tokens: list[int]  # those of the labels that the pretrained model's decoding would never choose
    silence: bool  # a transcript may be empty


class ModelRecord(Schema):
    """Everything needed to rebuild the model that the trained tensors belong to."""

    # 2 adds `contents`, `run_id` and `stopped_by_patience`; 3 adds `labels`, and Whisper's keys of `model`;
    # 4 adds `model.new_tokens`; 5 adds `needs_transcript`, and implies `trained_on_generation_prompt`.
    # 6 adds `speakers`, and `model.codec`.
    format_version: Literal[1, 2, 3, 4, 5, 6] = 6
    model: ModelSpec
    lora: LoraSpec | None = None
    encoder: TrainedEncoder | None = None
    labels: LabelSummary | None = dumped_if_set(None)  # only Whisper has them
    needs_transcript: bool = dumped_if_set(False)  # LTU-AS was trained with the spoken words as its input
    speakers: list[str] = dumped_if_set([])  # of a model that makes audio, the commonest first; "" stands for none
    dtype: Dtype
    quantization: Quantization
    prompt: str | None
    max_tokens: int
    # Everything that affects the training result, by dotted key. It shows whether a stage has changed since it ran.
    learnt: dict[str, Any]
    # For the keys of `learnt` that name files: a checksum of their content, or a Hub model's commit.
    contents: dict[str, str] = Field(default={})
    run_id: str = ""  # drawn when training starts; it tells a run that has gone on from one that was trained again
    stopped_by_patience: int | None = None  # the `eval.patience` that ended the run early

    @property
    def trained_on_generation_prompt(self) -> bool:
        """Before version 5, an answer followed whatever the chat template prints before one."""
        return self.format_version >= 5

    def at_step(self, step: int) -> "ModelRecord":
        """Return the record for the weights of this step, whose fingerprint differs from the final weights'."""
        return self.changed(learnt=self.learnt | {"step": step})

    @property
    def task(self) -> str | None:
        return self.learnt.get("task")

    @property
    def fingerprint(self) -> str:
        # A stage is planned before the checksum of its `init_from` is known.
        keys = (self.contents.keys() & self.learnt.keys()) - {"init_from"}
        contents = {f"content of {key}": self.contents[key] for key in keys}
        return hashlib.sha256(json.dumps(self.learnt | contents, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of(cls, path: Path) -> "RunFolder":
        """Return the run at `path`, which may also be one of its checkpoints, or its `final` folder."""
        if path.parent.name == "checkpoints" and re.fullmatch(CHECKPOINT_NAME, path.name):
            return cls(path.parent.parent)
        return cls(path.parent if path.name == "final" and (path / WEIGHTS_FILE).exists() else path)

    @property
    def home(self) -> "RunFolder":
        """The `output_dir` that this folder was made in. It is the same, but for `best`, `initial` and `set-aside`."""
        if self.path.parent.name == _SET_ASIDE:
            return RunFolder(self.path.parent.parent)
        outer = RunFolder(self.path.parent)
        return outer.home if self in (outer.best, outer.initial) and not (self.path / PLAN_FILE).exists() else self

    @property
    def set_aside(self) -> Path:
        return self.path / _SET_ASIDE

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def skipped(self) -> Path:
        return self.path / "skipped-rows.jsonl"

    def predictions(self, step: int) -> Path:
        return self.path / "predictions" / f"step-{step}.jsonl"

    @property
    def best(self) -> "RunFolder":
        """The best weights. The folder is laid out like a finished run, so it can be used wherever a run can."""
        return RunFolder(self.path / "best")

    @property
    def initial(self) -> "RunFolder":
        """A copy of the weights of `init_from`, if they are a checkpoint or a `best`, which their run may replace."""
        return RunFolder(self.path / "initial")

    @property
    def recordings(self) -> Path:
        """The lengths and checksums of the training audio, as it was when the run began."""
        return self.path / "recordings.arrow"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def weights(self) -> Path:
        return self.final / WEIGHTS_FILE

    @property
    def finished(self) -> bool:
        return self.final.exists()

    def read_record(self) -> ModelRecord:
        return read_stored(ModelRecord, self.final / RECORD_FILE)


def read_stored(schema: type[M], path: Path) -> M:
    """Read a JSON file that lowres wrote."""
    try:
        values = json.loads(path.read_bytes())
        version = values.get("format_version") if isinstance(values, dict) else None
        newest = schema.model_fields["format_version"].default
        if isinstance(version, int) and version > newest:
            raise LowresError(
                f"it has format version {version}, and this lowres reads up to {newest}",
                where=shown(path),
                fix="upgrade lowres",
            )
        return schema.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise DamagedError(path, f"`{'.'.join(map(str, detail['loc']))}`: {detail['msg']}") from error
    except (OSError, ValueError) as error:
        raise DamagedError(path, str(error)) from error
