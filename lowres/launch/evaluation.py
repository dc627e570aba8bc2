"""The plan for `lowres eval`: a stage that starts from a run, and only evaluates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowres.config.document import Document, Origin
from lowres.config.loading import ProfileFile, StageFile, load_profile, stage_from
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.machine.preflight import cache_shortfall, require_machine
from lowres.launch.planning import plan_stages, without_cache
from lowres.launch.training import keep_initial
from lowres.plan.explain import does_not_fit_error
from lowres.plan.plan import Plan
from lowres.run.base_models import located
from lowres.run.folder import PLAN_FILE, DamagedError, ModelRecord
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel

# Enough rows for any profile's largest micro-batch on many ranks.
_ROWS_IN_A_STEP = 1024


def plan_evaluation(
    saved: SavedModel,
    profile: str | None,
    assignments: Sequence[str],
    scratch: Path,
    note: Callable[[str], None],
) -> Plan:
    """Plan the evaluation of a run. Memory is planned as for training a small part, which needs at least as much."""
    record, file = saved.record, _stage(saved, assignments, scratch, note)
    go_offline_if_fetched([file.stage], note)
    source = require_machine(_profile(profile, record, assignments, note), note)
    (planned,) = plan_stages(
        [file], source, rehearse=False, dry_run=False, opened={saved.path: saved}, only_evaluates=True
    )
    if shortfall := cache_shortfall(planned.plan):
        planned = without_cache(planned, source, shortfall, rehearse=False)
    plan = planned.plan
    if plan.fits is False:
        raise does_not_fit_error(plan, shown(saved.path))
    for text in dict.fromkeys(plan.data_notes):
        note(text)
    if plan.dtype != record.dtype:
        note(f"trained in {record.dtype}, evaluated in {plan.dtype}")
    if not saved.run.home.finished:
        keep_initial(planned)
    return plan


def _stage(saved: SavedModel, assignments: Sequence[str], scratch: Path, note: Callable[[str], None]) -> StageFile:
    """Build a stage that starts from the run, and has the evaluation data as its training data."""
    run, stage = saved.run, stored_stage(saved.run, prefer_old=True)
    record = located(
        saved.record, stored_stage(run), note, skipped=[text.partition("=")[0].strip() for text in assignments]
    )
    data: dict[str, Any] = {
        "prompt": record.prompt,
        "max_tokens": record.max_tokens,
        "max_seconds": record.learnt["data.max_seconds"],
    }
    part = "decoder" if record.labels else "projector"
    model_keys: dict[str, Any] = {"model": record.model.model_dump(), "train": part}
    if stage:
        data = stage.data.model_dump()
        model_keys = stage.model_dump(include={"task", "task_args"}) if record.task else model_keys
    elif record.task or (run.path / PLAN_FILE).exists():
        raise DamagedError(run.path / PLAN_FILE, "it is needed to find the stage's data and task")
    values = model_keys | {
        "init_from": str(saved.path),
        "data": data | {"train": str(run.path)},  # a placeholder; `data.eval` replaces it below
        "batch_size": _ROWS_IN_A_STEP,
        "max_steps": 1,
        "seed": record.learnt.get("seed", 0),
        "output_dir": str(scratch),
    }
    file = stage_from(run.path, Document(values, {(): Origin(shown(run.path), run.path)}), assignments)
    spec = file.stage.data
    if spec.eval is None:
        raise LowresError("its stage has no `data.eval`", where=shown(run.path), fix="pass --data FILE")
    return replace(file, stage=file.stage.changed(data=spec.changed(train=spec.eval)))


def _profile(
    name: str | None, record: ModelRecord, assignments: Sequence[str], note: Callable[[str], None]
) -> ProfileFile:
    """Load the named profile, or one that matches this machine."""
    # The weights were trained with the model quantized in this way, so evaluation does the same.
    defaults = ["profile.nodes=1", "profile.tuning=lora", f"profile.quantization={record.quantization}"]
    assignments = [*defaults, *assignments]
    if name:
        return load_profile(name, assignments)
    from lowres.launch.machine.detection import detect_profile

    found = detect_profile(note)
    if found.device == "cpu":
        return load_profile("cpu", assignments)
    detected = found.model_dump(include={"devices", "gpu"}) | {
        "memory": f"{found.memory_bytes // 2**20}MiB",
        "dtype": found.choices()[0].dtype,
    }
    return load_profile(
        "4x24g" if found.devices > 1 else "1x24g",
        [*(f"profile.{key}={value}" for key, value in detected.items()), *assignments],
    )
