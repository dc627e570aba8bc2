"""The package's public functions. They import torch only when called, so `import lowres` is fast."""

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowres.inference.codec_lm import TrainedCodecLm
    from lowres.inference.model import TrainedModel
    from lowres.inference.task import TrainedTask

StageLike = str | PathLike[str] | Mapping[str, Any]


def plan_stage(
    stage: StageLike,
    profile: str | PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    no_data: bool = False,
    hours: float | None = None,
) -> dict[str, Any]:
    """Return the plan that `lowres launch --dry-run --json` prints. Its `fits` is False if the stage is too large.

    A stage is a path or a dict. `overrides` has the keys of `--set`, as in `{"lora.rank": 16, "profile.devices": 2}`.
    """
    from lowres.launch.python_calls import call

    return call([stage], profile, overrides, dry_run=True, no_data=no_data, hours=hours)[0]


def launch_stages(
    stages: StageLike | Sequence[StageLike],
    profile: str | PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    restart: bool = False,
    extend: bool = False,
) -> list[Path]:
    """Train the stages as `lowres launch` does, and return their run folders. An interrupt saves a checkpoint first."""
    from lowres.launch.python_calls import call

    listed = [stages] if isinstance(stages, str | PathLike | Mapping) else list(stages)
    return list(map(Path, call(listed, profile, overrides, restart=restart, extend=extend)))


def load(
    path: str | PathLike[str], *, cpu: bool = False, trust_remote_code: bool = False
) -> "TrainedModel | TrainedCodecLm | TrainedTask":
    """Load a run, a checkpoint or a composed model's export, onto the first GPU if there is one.

    The result has `generate(audio, prompt=None, *, max_new_tokens=None)`, which takes a clip or a list of them, and
    `segments`, which takes the same arguments and returns timed text. A model that makes audio has `speak(text)`
    instead, and a task's has `generate(audio)`.
    """
    from lowres.libraries import built_in_kernels_only
    from lowres.run.exports import find_trained, stage_of_task

    saved = find_trained(Path(path), warnings.warn, trusted=trust_remote_code)
    with built_in_kernels_only():
        from lowres.inference.loading import load_model
        from lowres.inference.model import settings_for
        from lowres.inference.task import TrainedTask
        from lowres.models.pretrained import quiet_transformers

        with quiet_transformers():
            if saved.record.task:
                return TrainedTask(saved, stage_of_task(saved), warnings.warn, cpu=cpu)
            return load_model(saved.record, saved, settings_for(saved.record, warnings.warn, cpu=cpu))


def training_arguments(kind: Any = None, *, batch_size: int | None = None, **arguments: Any) -> Any:
    """Return transformers' TrainingArguments, or its subclass `kind`, with the settings of `lowres run`'s profile.

    `batch_size` is the number of examples in an optimizer step, on any hardware. Other `arguments` are passed on.
    """
    from transformers import TrainingArguments

    from lowres.launch.trainer_arguments import trainer_keywords

    return (kind or TrainingArguments)(**trainer_keywords(batch_size, arguments))
