"""Plan all stages of a launch first, so that a mistake in the last is found before any training."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lowres.config.loading import ProfileFile, StageFile
from lowres.config.settings import Tuning
from lowres.config.stage import Stage
from lowres.data.augmentation import NOISE_KEY, checked_noise
from lowres.files.locations import shown
from lowres.launch.configs import config_names
from lowres.launch.earlier_run import Mode, changes, notes_on_earlier_run, require_same_run, will_train
from lowres.launch.importing import with_checkpoint_imported
from lowres.launch.parents import find_parent, parent_path
from lowres.launch.plan_cache import CachedPlan
from lowres.libraries import heavy_imports
from lowres.plan.explain import describe
from lowres.plan.plan import Plan
from lowres.run.base_models import local_contents, pinned, recorded_commit
from lowres.run.changes import saved_record
from lowres.run.folder import RECORD_FILE, ModelRecord, RunFolder
from lowres.run.lineage import StageOutput, encoder_in_use, lora_in_use, with_inherited_tokens
from lowres.run.own_files import require_no_clash
from lowres.run.saved_model import SavedModel, no_weights_error, open_saved
from lowres.tasks.user.loading import locating_task_errors

if TYPE_CHECKING:
    from lowres.plan.planner import Planner


@dataclass(frozen=True)
class PlannedStage:
    file: StageFile
    plan: Plan
    notes: list[str]  # the plan's notes, and notes about the run folder's current state
    parent: SavedModel | None = None  # the weights of `init_from`, unless this launch has yet to train them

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
    hours: float | None = None,
    mode: Mode = Mode.RESUME,
    opened: Mapping[Path, SavedModel] | None = None,
    only_evaluates: bool = False,
) -> list[PlannedStage]:
    """Plan the stages in order. `opened` has weights to use for an `init_from`, by its path."""
    outcomes = {path: StageOutput.of(saved) for path, saved in (opened or {}).items()}
    planned = []
    for given in files:
        with given.document.locating_errors(), locating_task_errors(given.stage):
            file, notes = with_checkpoint_imported(given, download=not dry_run)
            stage, run = file.stage, RunFolder(Path(file.stage.output_dir))
            if run.finished and not (run.final / RECORD_FILE).exists():  # that folder may be the user's
                require_no_clash(run, ())
            earlier = None if mode is Mode.RESTART else saved_record(run)
            parent = find_parent(stage, outcomes, notes.append, resumes=earlier is not None)
            if stage.init_from and not (parent or dry_run):
                raise no_weights_error(Path(stage.init_from), "init_from")
            stage = with_inherited_tokens(stage, parent.record if parent else None)
            file = replace(file, stage=stage)
            reusable = dry_run and not stage.task  # a user's task may have changed its code
            cache = CachedPlan(stage, source, parent, earlier, [rehearse, hours], no_data=no_data) if reusable else None
            cached = cache.read() if cache else None
            planner = partial(make_planner, stage, source.profile.tuning, parent, no_data=no_data, earlier=earlier)
            plan, outcome = cached or planner(only_evaluates=only_evaluates).plan(
                source, rehearse=rehearse, hours=hours
            )
            if cache and not cached:
                cache.write(plan, outcome)
            saved = parent.saved if parent else None
            plan = plan.starting_from(saved).changed(extends_run=mode is Mode.EXTEND)
            if not dry_run:
                _require_launchable(plan, mode)
                notes += _warnings_on_hub_weights(plan, parent, mode)
            kept = not will_train(plan, mode) and not changes(plan)
            outcomes[run.path] = StageOutput.of(open_saved(run.path, notes.append)) if kept else outcome
            notes += [*plan.notes, *_notes_on_state(plan, parent, mode)]
            planned.append(PlannedStage(file, plan, notes, saved))
    return planned


def without_cache(stage: PlannedStage, source: ProfileFile, reason: str, *, rehearse: bool) -> PlannedStage:
    """Plan a stage again without the encoder cache. Its `init_from` must have its weights."""
    uncached = replace(source, profile=source.profile.changed(encoder_cache=False))
    mode = Mode.EXTEND if stage.plan.extends_run else Mode.RESUME
    opened = {parent_path(stage.file.stage.init_from or ""): stage.parent} if stage.parent else None
    (planned,) = plan_stages(
        [stage.file],
        uncached,
        rehearse=rehearse,
        dry_run=False,
        mode=mode,
        opened=opened,
        only_evaluates=stage.plan.only_evaluates,
    )
    return replace(planned, notes=[reason, *planned.notes])


def plan_on_profiles(
    file: StageFile,
    sources: Sequence[ProfileFile],
    note: Callable[[str], None] = print,
    *,
    no_data: bool,
    hours: float | None = None,
) -> list[Plan]:
    with file.document.locating_errors(), locating_task_errors(file.stage):
        file, _ = with_checkpoint_imported(file)
        parent = find_parent(file.stage, {}, note, resumes=False)
        stage = with_inherited_tokens(file.stage, parent.record if parent else None)
        tunings = dict.fromkeys(source.profile.tuning for source in sources)
        planners = {tuning: make_planner(stage, tuning, parent, no_data=no_data) for tuning in tunings}
        return [planners[source.profile.tuning].plan(source, with_advice=False, hours=hours)[0] for source in sources]


def make_planner(
    stage: Stage,
    tuning: Tuning,
    parent: StageOutput | None,
    *,
    no_data: bool,
    earlier: ModelRecord | None = None,
    only_evaluates: bool = False,
) -> "Planner":
    # These take seconds to import, and a repeated dry run does not need them.
    with heavy_imports():
        from lowres.models.pretrained import silence_transformers, source_of
        from lowres.plan.planner import Planner
        from lowres.tasks.registry import open_task

    silence_transformers()
    contents, records = local_contents(stage), [earlier, parent.record if parent else None]
    for key, name in stage.model.sources.items():
        if not Path(name).is_absolute():
            contents[f"model.{key}"] = recorded_commit(key, name, records) or source_of(stage.model, key).commit()
    if stage.data.augment.noise and not no_data:
        contents[NOISE_KEY] = checked_noise(Path(stage.data.augment.noise.path))
    at_commits = stage.changed(model=pinned(stage.model, contents))
    task = open_task(at_commits, lora_in_use(stage, tuning, parent), encoder_in_use(stage, parent))
    return Planner(
        task, stage, tuning, parent, contents, no_data=no_data, earlier=earlier, only_evaluates=only_evaluates
    )


def _require_launchable(plan: Plan, mode: Mode) -> None:
    from lowres.models.pretrained import source_of

    if will_train(plan, mode) and plan.fits is not False:
        require_no_clash(plan.run, config_names(plan))
        for key in plan.stage.model.sources:
            if not (key == "encoder" and plan.stage.data.features):
                source_of(plan.stage.model, key).require_weights()
    if mode is not Mode.RESTART:
        require_same_run(plan)


def _warnings_on_hub_weights(plan: Plan, parent: StageOutput | None, mode: Mode) -> list[str]:
    """Repeat the planner's check of the weights. It downloads none, and a launch is about to."""
    name = plan.stage.model.pretrained or plan.stage.model.llm
    if not name or Path(name).is_absolute() or plan.only_evaluates or plan.fits is False or not will_train(plan, mode):
        return []
    from lowres.models.builders import builder_of
    from lowres.models.codec_lm import CodecLmBuilder
    from lowres.tasks.end_of_turn import warnings_on_end_of_turn

    if isinstance(builder := builder_of(plan.record), CodecLmBuilder):  # its end token is new, and always trained
        return []
    found = warnings_on_end_of_turn(builder, plan.stage, plan, parent, download=True)
    return [text for text in found if text not in plan.notes]


def _notes_on_state(plan: Plan, parent: StageOutput | None, mode: Mode) -> Iterator[str]:
    if plan.train_data is None:
        yield "the command needs a plan made with the data, so leave out --no-data before you paste it"
    if plan.layer_streaming and plan.device == "cuda" and not plan.memory.host_available_bytes:
        yield "this plan assumes enough host memory, and a launch uses what is free; set `host_memory` to plan for it"
    if plan.parent and parent is None:
        yield (
            f"there is no finished run in {shown(plan.parent.path)} yet, so its tensors are not checked; "
            "list that stage before this one, so that the printed command is valid"
        )
    if mode is not Mode.RESTART:
        yield from notes_on_earlier_run(plan, mode)
