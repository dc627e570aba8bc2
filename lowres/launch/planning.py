"""Plan all stages of a launch first, so that a mistake in the last is found before any training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lowres.config.loading import ProfileFile, StageFile
from lowres.config.settings import Tuning
from lowres.config.stage import Stage
from lowres.errors import LowresError, first_few
from lowres.files.locations import shown
from lowres.launch.ltu_import import with_checkpoint_imported
from lowres.launch.plan_cache import CachedPlan
from lowres.libraries import heavy_imports
from lowres.plan.explain import describe
from lowres.plan.plan import Plan
from lowres.run.checkpoints import latest_state
from lowres.run.folder import RunFolder
from lowres.run.lineage import StageOutput, differences, encoder_in_use, lora_in_use
from lowres.tasks.user.loading import locating_task_errors

if TYPE_CHECKING:
    from lowres.plan.planner import Planner


@dataclass(frozen=True)
class PlannedStage:
    file: StageFile
    plan: Plan
    notes: list[str]  # the plan's notes, and notes about the run folder's current state

    @property
    def summary(self) -> str:
        return f"{shown(self.file.path)} on {self.plan.profile}\n{describe(self.plan)}"

    def announce(self, say: Callable[[str], None], note: Callable[[str], None]) -> None:
        say(self.summary)
        for text in self.notes:
            note(text)


def plan_stages(
    files: Sequence[StageFile],
    source: ProfileFile,
    *,
    rehearse: bool,
    dry_run: bool,
    no_data: bool = False,
    restart: bool = False,
) -> list[PlannedStage]:
    outcomes: dict[Path, StageOutput] = {}
    planned = []
    for given in files:
        with given.document.locating_errors(), locating_task_errors(given.stage):
            file, imported = with_checkpoint_imported(given)
            parent = _parent(file, outcomes)
            reusable = dry_run and not file.stage.task  # a user's task may have changed its code
            cache = CachedPlan(file.stage, source, parent, rehearse=rehearse, no_data=no_data) if reusable else None
            cached = cache.read() if cache else None
            planner = partial(make_planner, file.stage, source.profile.tuning, parent, no_data=no_data)
            plan, outcome = cached or planner().plan(source, rehearse=rehearse)
            if cache and not cached:
                cache.write(plan, outcome)
            if not dry_run:
                _require_launchable(plan, restart)
            kept = plan.run.finished and not restart and not _changes(plan)
            outcomes[plan.run.path] = StageOutput.of(plan.run) if kept else outcome
            planned.append(PlannedStage(file, plan, [*imported, *plan.notes, *_notes_on_state(plan, parent, restart)]))
    return planned


def without_cache(stage: PlannedStage, source: ProfileFile, reason: str, *, rehearse: bool) -> PlannedStage:
    """Plan a stage again without the encoder cache. Its `init_from` stage must have finished."""
    uncached = replace(source, profile=source.profile.changed(encoder_cache=False))
    (planned,) = plan_stages([stage.file], uncached, rehearse=rehearse, dry_run=False)
    return replace(planned, notes=[reason, *planned.notes])


def plan_on_profiles(file: StageFile, sources: Sequence[ProfileFile], *, no_data: bool) -> list[Plan]:
    with file.document.locating_errors(), locating_task_errors(file.stage):
        file, _ = with_checkpoint_imported(file)
        parent = _parent(file, {})
        tunings = dict.fromkeys(source.profile.tuning for source in sources)
        planners = {tuning: make_planner(file.stage, tuning, parent, no_data=no_data) for tuning in tunings}
        return [planners[source.profile.tuning].plan(source, with_advice=False)[0] for source in sources]


def make_planner(stage: Stage, tuning: Tuning, parent: StageOutput | None, *, no_data: bool) -> "Planner":
    # These take seconds to import, and a repeated dry run does not need them.
    with heavy_imports():
        from lowres.models.pretrained import silence_transformers
        from lowres.plan.planner import Planner
        from lowres.tasks.registry import open_task

    silence_transformers()
    task = open_task(stage, lora_in_use(stage, tuning, parent), encoder_in_use(stage, parent))
    return Planner(task, stage, tuning, parent, no_data=no_data)


def _parent(file: StageFile, outcomes: dict[Path, StageOutput]) -> StageOutput | None:
    if not file.stage.init_from:
        return None
    run = RunFolder.of_finished(Path(file.stage.init_from))
    return outcomes.get(run.path) or (StageOutput.of(run) if run.finished else None)


def _changes(plan: Plan) -> list[str]:
    """List how the stage differs from the run in its output folder, if that run has saved anything."""
    if plan.run.finished:
        return differences(plan.run.read_record().learnt, plan.record.learnt)
    state = latest_state(plan.run)
    return differences(state.record.learnt, plan.record.learnt) if state else []


def _require_launchable(plan: Plan, restart: bool) -> None:
    from lowres.models.pretrained import source_of

    if (restart or not plan.run.finished) and plan.fits is not False:
        for key in plan.stage.model.sources:
            if not (key == "encoder" and plan.stage.data.features):
                source_of(plan.stage.model, key).require_weights()
    if not restart and (changes := _changes(plan)):
        raise LowresError(
            f"{shown(plan.run.path)} holds a run of a different stage:{first_few(changes)}",
            key="output_dir",
            fix="pass --restart, which sets that run aside, or choose another `output_dir`",
        )


def _notes_on_state(plan: Plan, parent: StageOutput | None, restart: bool) -> Iterator[str]:
    if plan.train_data is None:
        yield "the command needs a plan made with the data, so leave out --no-data before you paste it"
    if plan.parent and parent is None:
        yield (
            f"there is no finished run in {shown(plan.parent.path)} yet, so its tensors are not checked; "
            "list that stage before this one, so that the printed command is valid"
        )
    if restart:
        return
    if changes := _changes(plan):
        yield f"{shown(plan.run.path)} holds a different run, so a launch would need --restart:{first_few(changes)}"
    elif plan.run.finished:
        return
    elif state := latest_state(plan.run):
        yield f"the run in {shown(plan.run.path)} has a checkpoint of step {state.progress.step}, and will resume"
    elif plan.run.metrics.exists():
        yield f"the unfinished run in {shown(plan.run.path)} has no checkpoint, so training starts at step 1"
