"""`lowres launch`"""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Assignments, Cpu, NoData, ProfileName
from lowres.cli.output import note, say
from lowres.config.loading import ProfileFile, load_profile, load_stage
from lowres.config.locations import absolute, shown
from lowres.config.run_folder import RunFolder
from lowres.config.run_lock import locked
from lowres.config.sizes import memory_cap
from lowres.errors import ExitCode, LowresError
from lowres.launch.cache_room import cache_shortfall
from lowres.launch.configs import prepare_launch, scratch_folder
from lowres.launch.preflight import require_machine, require_room
from lowres.launch.sequence import check_sequence
from lowres.launch.stages import PlannedStage, plan_stages, without_cache
from lowres.launch.supervisor import supervise
from lowres.launch.task_check import warnings_on_task
from lowres.launch.workers import stall_seconds
from lowres.plan.explain import describe, refusal

# For the workers of a launcher that has just been killed to end.
_SECONDS_FOR_ORPHANS = 5


def launch(
    stages: Annotated[list[Path], typer.Argument(metavar="STAGE.yaml...", help="Stage files, in order.")],
    profile: ProfileName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, configs and command, and stop.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="With --dry-run: write the configs here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print only each plan, as JSON.")] = False,
    cpu: Cpu = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Set each stage's earlier run aside, and start over.")
    ] = False,
    no_data: NoData = False,
    assignments: Assignments = None,
) -> None:
    """Train each stage in turn, skipping those that have finished and resuming one that has not."""
    for flag, given in {"--dump": dump, "--json": as_json, "--no-data": no_data}.items():
        if given and not dry_run:
            raise LowresError(f"{flag} is for a dry run", fix="add --dry-run")
    source = load_profile(profile, assignments or ())
    files = [load_stage(path, assignments or (), need_data=not no_data) for path in stages]
    check_sequence(files, source, dry_run=dry_run)
    # Mistakes in the environment are reported now, not by each worker.
    memory_cap()
    stall_seconds()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # while no step runs, there is nothing to save
    if not (dry_run or cpu):
        source = require_machine(source, note)
    planned = plan_stages(files, source, rehearse=cpu, dry_run=dry_run, no_data=no_data, restart=restart)
    if dry_run:
        for stage in planned:
            _show(stage, _dump_folder(stage, planned, dump), as_json)
    for stage in planned:
        if stage.plan.fits is False and (dry_run or restart or not stage.plan.run.finished):
            if not dry_run:
                _announce(stage)
            raise refusal(stage.plan, shown(stage.file.path))
    if not dry_run:
        for stage in planned:
            _train_if_unfinished(stage, source, rehearse=cpu, restart=restart)


def _train_if_unfinished(stage: PlannedStage, source: ProfileFile, *, rehearse: bool, restart: bool) -> None:
    run, name = stage.plan.run, shown(stage.file.path)
    # A finished run may lie where it cannot be locked.
    if restart or not run.finished:
        with locked(run, "launcher"):
            with locked(run, "workers", _SECONDS_FOR_ORPHANS):
                if restart and (old := run.set_aside()):
                    note(f"the earlier run is now in {shown(old)}")
            if not run.finished:
                return _train_with_or_without_cache(stage, source, rehearse=rehearse)
    return say(f"{name} has finished already, in {shown(run.path)}: skipped")


def _train_with_or_without_cache(stage: PlannedStage, source: ProfileFile, *, rehearse: bool) -> None:
    # Only now, since earlier stages take room too.
    if not (shortfall := cache_shortfall(stage.plan)):
        try:
            return _train(stage)
        except LowresError as error:
            # Another program may have filled the disk while the clips were encoded.
            if error.exit_code != ExitCode.RUN_FAILED or not (shortfall := cache_shortfall(stage.plan)):
                raise
    return _train(without_cache(stage, source, shortfall, rehearse=rehearse))


def _train(stage: PlannedStage) -> None:
    run, name = stage.plan.run, shown(stage.file.path)
    _announce(stage)
    if stage.plan.fits is False:
        raise refusal(stage.plan, name)
    require_room(stage.plan, note)
    for text in warnings_on_task(stage.file, stage.plan):
        note(text)
    supervise(stage.plan, say)
    say(f"{name} finished: {shown(run.weights)}")


def _show(stage: PlannedStage, folder: Path, as_json: bool) -> None:
    if RunFolder(folder).metrics.exists():
        raise LowresError(f"{shown(folder)} holds a run, whose configs would be lost", fix="give --dump another folder")
    prepared = prepare_launch(stage.plan, folder)
    prepared.write()
    if as_json:
        print(json.dumps(stage.plan.model_dump()), flush=True)
    elif stage.plan.fits is False:
        print(_summary(stage), flush=True)
    else:
        print(_summary(stage), prepared.listing, sep="\n\n", flush=True)
    for text in stage.notes:
        note(text)
    if shortfall := cache_shortfall(stage.plan):
        note(f"on this machine, {shortfall}")


def _announce(stage: PlannedStage) -> None:
    say(_summary(stage))
    for text in stage.notes:
        note(text)


def _summary(stage: PlannedStage) -> str:
    return f"{shown(stage.file.path)} on {stage.plan.profile}\n{describe(stage.plan)}"


def _dump_folder(stage: PlannedStage, planned: list[PlannedStage], dump: Path | None) -> Path:
    if dump is None:
        # The printed command needs its files somewhere, and a dry run leaves `output_dir` alone.
        return scratch_folder(stage.plan.model_dump_json())
    if len(planned) == 1:
        return absolute(dump)
    stems = [other.file.path.stem for other in planned]
    stem = stage.file.path.stem
    return absolute(dump) / (stem if len(set(stems)) == len(stems) else f"{planned.index(stage) + 1}-{stem}")
