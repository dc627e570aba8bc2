"""The files of a stage's `output_dir`, and the record that is saved beside its trained weights."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from lowres.config.schema import Schema
from lowres.config.settings import Dtype, Quantization
from lowres.config.stage import LoraSpec, ModelSpec
from lowres.errors import LowresError
from lowres.files.locations import shown

FORMAT_VERSION = 1
PLAN_FILE = "plan.json"
ACCELERATE_FILE = "accelerate.yaml"
DEEPSPEED_FILE = "deepspeed.json"
WEIGHTS_FILE = "weights.safetensors"
RECORD_FILE = "model.json"
BEST_FILE = "best.json"

Shapes = dict[str, tuple[int, ...]]
M = TypeVar("M", bound=BaseModel)


class DamagedError(LowresError):
    def __init__(self, path: Path, reason: str) -> None:
        fix = "restore it from a copy, or train that stage again"
        super().__init__(f"missing or damaged ({reason})", where=shown(path), fix=fix)


class TrainedEncoder(Schema):
    """An encoder that a run has trained. Its outputs cannot be cached, because it has tensors of its own."""

    lora: LoraSpec | None = None


class ModelRecord(Schema):
    """Everything needed to rebuild the model that the trained tensors belong to."""

    format_version: Literal[1] = 1
    model: ModelSpec
    lora: LoraSpec | None = None
    encoder: TrainedEncoder | None = None
    dtype: Dtype
    quantization: Quantization
    prompt: str | None
    max_tokens: int
    # Everything that affects the training result, by dotted key. It shows whether a stage has changed since it ran.
    learnt: dict[str, Any]

    @property
    def task(self) -> str | None:
        return self.learnt.get("task")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.learnt, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of_finished(cls, path: Path) -> "RunFolder":
        """Return the run at `path`. The path may also be the run's `final` folder, which users often give."""
        return cls(path.parent if path.name == "final" and (path / WEIGHTS_FILE).exists() else path)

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

    def set_aside(self) -> Path | None:
        """Move the run, if there is one, into a subfolder. Whatever else the folder holds stays."""
        configs = [self.path / name for name in (PLAN_FILE, ACCELERATE_FILE, DEEPSPEED_FILE)]
        # `final` goes last, so that a kill cannot leave a finished run looking unfinished.
        logged = [
            path for path in (self.predictions(0).parent, self.best.path, self.tensorboard) if self.metrics.exists()
        ]
        parts = [path for path in (self.checkpoints, self.metrics, self.skipped, *logged, self.final) if path.exists()]
        if not parts:
            return None
        target = next(path for number in count(1) if not (path := self.path / "set-aside" / str(number)).exists())
        target.mkdir(parents=True)
        for path in [*filter(Path.exists, configs), *parts]:
            path.rename(target / path.name)
        return target

    def remove_unsaved_logs(self) -> None:
        """Remove the logs and best weights of a run that saved no checkpoint. The user's own files are kept."""
        if (self.best.final / BEST_FILE).exists():
            shutil.rmtree(self.best.final)
        for path in (self.metrics, self.skipped, *self.predictions(0).parent.glob("step-[0-9]*.jsonl")):
            path.unlink(missing_ok=True)

    def require_finished(self) -> "RunFolder":
        if not self.finished:
            fix = "give the `output_dir` of a stage that has ended"
            raise LowresError("there is no finished run here", where=shown(self.path), fix=fix)
        return self

    def read_record(self) -> ModelRecord:
        return read_stored(ModelRecord, self.final / RECORD_FILE)

    def read_shapes(self) -> Shapes:
        return read_shapes(self.weights)


def read_shapes(weights: Path) -> Shapes:
    try:
        with safe_open(weights, framework="numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DamagedError(weights, str(error)) from error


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
