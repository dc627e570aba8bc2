"""Plan all the stages of a launch, so that a mistake in the last is found before the first trains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lowres.config.loading import ProfileFile, StageFile
from lowres.config.locations import shown
from lowres.config.run_folder import RunFolder
from lowres.errors import LowresError, first_few
from lowres.models.pretrained import Pretrained, quieten_transformers
from lowres.plan.lineage import Outcome, differences
from lowres.plan.plan import Plan
from lowres.plan.planner import make_plan


@dataclass(frozen=True)
class PlannedStage:
    file: StageFile
    plan: Plan
    notes: list[str]  # the plan's, and those about what is on disk now


def plan_stages(
    files: Sequence[StageFile], source: ProfileFile, *, rehearse: bool, dry_run: bool
) -> list[PlannedStage]:
    quieten_transformers()
    outcomes: dict[Path, Outcome] = {}
    planned = []
    for file in files:
        with file.document.locating_errors():
            parent = _parent(file, outcomes)
            plan, outcome = make_plan(file.stage, source, parent, rehearse=rehearse)
            if not dry_run:
                _require_launchable(plan)
            outcomes[plan.run.path] = Outcome.of(plan.run) if plan.run.finished and not _changes(plan) else outcome
            planned.append(PlannedStage(file, plan, [*plan.notes, *_state_on_disk(plan, parent)]))
    return planned


def _parent(file: StageFile, outcomes: dict[Path, Outcome]) -> Outcome | None:
    if not file.stage.init_from:
        return None
    run = RunFolder.of_finished(Path(file.stage.init_from))
    return outcomes.get(run.path) or (Outcome.of(run) if run.finished else None)


def _changes(plan: Plan) -> list[str]:
    return differences(plan.run.read_record().learnt, plan.record.learnt)


def _require_launchable(plan: Plan) -> None:
    if not plan.run.finished:
        Pretrained(plan.stage.model.encoder, "model.encoder").require_weights()
        Pretrained(plan.stage.model.llm, "model.llm").require_weights()
    elif changes := _changes(plan):
        raise LowresError(
            f"{shown(plan.run.path)} holds a finished run of a different stage:{first_few(changes)}",
            key="output_dir",
            fix="choose another `output_dir`, or move that folder away",
        )


def _state_on_disk(plan: Plan, parent: Outcome | None) -> Iterator[str]:
    if plan.parent and parent is None:
        yield (
            f"there is no finished run in {shown(plan.parent.path)} yet, so its tensors are not checked; "
            "list that stage first for a command that works once it has run"
        )
    if plan.run.finished:
        if changes := _changes(plan):
            yield f"{shown(plan.run.path)} holds a different finished run, so a launch would stop:{first_few(changes)}"
    elif plan.run.metrics.exists():
        yield f"the unfinished run in {shown(plan.run.path)} saved no weights, so training starts at step 1"
