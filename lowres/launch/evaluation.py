"""The plan for `lowres eval`: a stage that only evaluates, on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from lowres.config.loading import ProfileFile, load_profile
from lowres.data.index import Index
from lowres.data.row_columns import group_by_columns
from lowres.data.statistics import note_on_overlap, overlapping_rows
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.launch.evaluated_stage import Evaluated
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.machine.preflight import cache_shortfall, require_machine
from lowres.launch.planning import plan_stages, without_cache
from lowres.launch.training import keep_initial
from lowres.plan.explain import does_not_fit_error
from lowres.plan.plan import Plan
from lowres.run.folder import PLAN_FILE, ModelRecord, read_stored
from lowres.run.saved_model import SavedModel


def plan_evaluation(
    evaluated: Evaluated,
    profile: str | None,
    assignments: Sequence[str],
    by: Sequence[str],
    scratch: Path,
    note: Callable[[str], None],
) -> Plan:
    saved, file = evaluated.saved, evaluated.stage(assignments, scratch)
    go_offline_if_fetched([file.stage], note)
    source = require_machine(_profile(profile, saved.record if saved else None, assignments, note), note)
    opened = {saved.path: saved} if saved else None
    (planned,) = plan_stages([file], source, rehearse=False, dry_run=False, opened=opened, only_evaluates=True)
    if shortfall := cache_shortfall(planned.plan):
        planned = without_cache(planned, source, shortfall, rehearse=False)
    plan = planned.plan
    if plan.fits is False:
        raise does_not_fit_error(plan, shown(evaluated.path))
    assert plan.eval_data
    group_by_columns(Index(Path(plan.eval_data.index)), by)  # a wrong name is reported before the model loads
    for text in (
        *plan.data_notes,
        *_differences(plan, saved.record if saved else None),
        *_seen_in_training(plan, saved),
    ):
        note(text)
    if planned.parent and not planned.parent.run.home.finished:
        keep_initial(planned)
    return plan.changed(scored_by=list(by))


def _seen_in_training(plan: Plan, saved: SavedModel | None) -> Iterator[str]:
    with suppress(LowresError):  # the run's index may have been deleted, or be on another machine
        trained = saved and read_stored(Plan, saved.run.home.path / PLAN_FILE).train_data
        if trained and plan.eval_data:
            shared = overlapping_rows(Index(Path(trained.index)), Index(Path(plan.eval_data.index)))
            yield from [note_on_overlap(shared)] * bool(shared)


def _differences(plan: Plan, trained: ModelRecord | None) -> Iterator[str]:
    if trained is None:
        yield from [f"evaluated in {plan.quantization}, which is lossy"] * (plan.quantization != "none")
        return
    if plan.dtype != trained.dtype:
        yield f"trained in {trained.dtype}, evaluated in {plan.dtype}"
    if plan.stage.data.eval_fraction and plan.record.contents["data.eval"] != trained.contents.get("data.eval"):
        yield "warning: these are not the rows that the run held out, so it may have been trained on some of them"


def _profile(
    name: str | None, record: ModelRecord | None, assignments: Sequence[str], note: Callable[[str], None]
) -> ProfileFile:
    """Load the named profile, or one that matches this machine."""
    # The weights were trained with the model quantized in this way, so evaluation does the same.
    quantization = [f"profile.quantization={record.quantization}"] if record else []
    assignments = ["profile.nodes=1", "profile.tuning=lora", *quantization, *assignments]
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
