"""`lowres launch`"""

import json
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import (
    Assignments,
    Cpu,
    Hours,
    MainNode,
    NoData,
    NodeRank,
    ProfileName,
    Stages,
    require_valid_hours,
)
from lowres.cli.output import note, say
from lowres.config.loading import ProfileFile, StageFile, load_profile, load_stage
from lowres.config.sizes import memory_cap
from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.launch.cluster import slurm
from lowres.launch.cluster.multinode import follow, lead_cluster
from lowres.launch.cluster.placement import find_address
from lowres.launch.configs import NodeAddress, prepare_launch, scratch_folder
from lowres.launch.earlier_run import DifferentRunError, Mode, will_train
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.machine.preflight import cache_shortfall, require_machine, require_resources, with_free_host_memory
from lowres.launch.planning import PlannedStage, plan_stages
from lowres.launch.restarting import command_digest, runs_of, set_runs_aside
from lowres.launch.stage_order import check_sequence
from lowres.launch.supervision.watchdog import stall_seconds
from lowres.launch.training import Training
from lowres.plan.explain import does_not_fit_error
from lowres.plan.plan import Plan
from lowres.run.folder import DamagedError, RunFolder
from lowres.run.own_files import is_log
from lowres.run.restarts import RESTART_FILE, forget_restart, were_restarted


def launch(
    stages: Stages,
    profile: ProfileName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, configs and command, and stop.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="With --dry-run: write the configs here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print only each plan, as JSON.")] = False,
    no_data: NoData = False,
    hours: Hours = None,
    cpu: Cpu = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Set each stage's earlier run aside, and start over.")
    ] = False,
    extend: Annotated[
        bool, typer.Option("--extend", help="Train a finished or stopped run on, to larger epochs or max_steps.")
    ] = False,
    for_slurm: Annotated[bool, typer.Option("--slurm", help="Plan, and print an sbatch script.")] = False,
    submit: Annotated[bool, typer.Option("--submit", help="Submit that script, and print the job's id.")] = False,
    node_rank: NodeRank = None,
    main_node: MainNode = None,
    assignments: Assignments = None,
) -> None:
    """Train each stage in turn, skipping those that have finished and resuming one that has not."""
    for flag, given in {"--dump": dump, "--json": as_json, "--no-data": no_data}.items():
        if given and not dry_run:
            raise LowresError(f"{flag} is for a dry run", fix="add --dry-run")
    require_valid_hours(hours, no_data=no_data)
    batch, mode = for_slurm or submit, mode_of(restart=restart, extend=extend)
    if batch and (dry_run or node_rank is not None):
        raise LowresError("--dry-run and --node-rank do not go with Slurm's script", fix="--slurm alone trains nothing")
    if for_slurm and restart and not submit:
        raise LowresError("a script with --restart would start over at each requeue", fix="add --submit")
    source = load_profile(profile, assignments or ())
    files = [load_stage(path, assignments or (), need_data=not no_data) for path in stages]
    prepare(files, source, dry_run=dry_run)
    address = find_address(source.profile.nodes, node_rank, main_node, required=not (dry_run or batch))
    if dry_run:
        planned = plan_stages(files, source, rehearse=cpu, dry_run=True, no_data=no_data, hours=hours, mode=mode)
        show_plans(planned, dump, address, as_json=as_json)
        if too_large := next((stage for stage in planned if stage.plan.fits is False), None):
            raise does_not_fit_error(too_large.plan, shown(too_large.file.path))
    elif batch:
        flags = [f"--profile={profile}", *(f"--set={text}" for text in assignments or ()), *["--cpu"] * cpu]
        flags += ["--extend"] * extend
        flags += [f"--main-node={main_node}"] if main_node else []
        requested = source.profile.changed(device="cpu") if cpu else source.profile
        write_script = partial(
            slurm.sbatch_script, requested, f"lowres-{stages[0].stem}", [*flags, "--", *map(str, stages)]
        )
        write_script()  # a mistake in the options is reported before the slow planning
        planned = _plan_or_refuse(files, source, cpu, mode)
        for stage in planned:
            stage.announce(say, note)
        # The job plans again within its own memory, so streaming must ask for it. That limits the other stages too.
        streams = any(it.plan.layer_streaming for it in planned)
        script = write_script(max(it.plan.memory.host_bytes or 0 for it in planned) if streams else 0)
        if restart:
            set_runs_aside(runs_of(files), None, note)
        print(slurm.submit(script) if submit else script.removesuffix("\n"))
    else:
        train_stages(files, source, address, mode, cpu=cpu)


def mode_of(*, restart: bool, extend: bool) -> Mode:
    if restart and extend:
        raise LowresError("--restart starts over, and --extend goes on", fix="leave one out")
    return Mode.RESTART if restart else Mode.EXTEND if extend else Mode.RESUME


def prepare(files: list[StageFile], source: ProfileFile, *, dry_run: bool) -> None:
    """Check the stages and the environment, and set this process up to plan them."""
    check_sequence(files, source, dry_run=dry_run)
    # Read these environment variables now, so that a mistake is reported once and not by each worker.
    memory_cap()
    stall_seconds()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # SIGUSR1 asks for a checkpoint, and there is none to save yet
    go_offline_if_fetched([file.stage for file in files], note)


def train_stages(files: list[StageFile], source: ProfileFile, address: NodeAddress, mode: Mode, *, cpu: bool) -> None:
    if address.rank:
        return _follow(files, source, address, cpu)
    with lead_cluster(address, source.profile.nodes) as cluster:
        command = command_digest(files, source, rehearse=cpu) if mode is Mode.RESTART else None
        source = with_free_host_memory(source) if cpu else require_machine(source, note)
        planned = (
            _plan_and_restart(files, source, cpu, command) if command else _plan_or_refuse(files, source, cpu, mode)
        )
        for stage in planned:
            Training(source, cluster, cpu, say, note).train_if_unfinished(stage)
        for run in runs_of(files):
            forget_restart(run)


def _plan_or_refuse(files: list[StageFile], source: ProfileFile, rehearse: bool, mode: Mode) -> list[PlannedStage]:
    planned = plan_stages(files, source, rehearse=rehearse, dry_run=False, mode=mode)
    for stage in planned:
        if stage.plan.fits is False and will_train(stage.plan, mode):
            stage.announce(say, note)
            raise does_not_fit_error(stage.plan, shown(stage.file.path))
    return planned


def _plan_and_restart(files: list[StageFile], source: ProfileFile, rehearse: bool, command: str) -> list[PlannedStage]:
    if were_restarted(runs := runs_of(files), command):
        with suppress(DifferentRunError, DamagedError):  # the data or a model has changed since
            planned = _plan_or_refuse(files, source, rehearse, Mode.RESUME)
            marker = shown(runs[0].path / RESTART_FILE)
            note(
                f"this --restart was interrupted and nothing has changed, so it resumes; delete {marker} to start over"
            )
            return planned
    planned = _plan_or_refuse(files, source, rehearse, Mode.RESTART)
    set_runs_aside(runs, command, note)
    return planned


def _follow(files: list[StageFile], source: ProfileFile, address: NodeAddress, rehearse: bool) -> None:
    def preflight(plan: Plan | None) -> None:
        if plan:
            require_resources(plan, note)
        elif not rehearse:
            require_machine(source, note)

    say(f"node {address.rank}: following node 0, at {address.host_and_port}, which logs the run")
    raise typer.Exit(follow(address, runs_of(files), preflight))


def show_plans(planned: list[PlannedStage], dump: Path | None, address: NodeAddress, *, as_json: bool) -> None:
    for stage in planned:
        folder = _dump_folder(stage, planned, dump)
        if is_log(RunFolder(folder).metrics):
            problem = f"{shown(folder)} holds a run, whose configs would be lost"
            raise LowresError(problem, fix="give --dump another folder")
        prepared = prepare_launch(stage.plan, folder, address)
        prepared.write()
        if as_json:
            print(json.dumps(stage.plan.model_dump()), flush=True)
        else:
            print(stage.summary if stage.plan.fits is False else f"{stage.summary}\n\n{prepared.listing}", flush=True)
        for text in stage.notes:
            note(text)
        if shortfall := cache_shortfall(stage.plan):
            note(f"on this machine, {shortfall}")


def _dump_folder(stage: PlannedStage, planned: list[PlannedStage], dump: Path | None) -> Path:
    if dump is None:
        # The printed command needs its config files, and a dry run must not write to `output_dir`.
        return scratch_folder(stage.plan.model_dump_json())
    if len(planned) == 1:
        return absolute(dump)
    stems = [other.file.path.stem for other in planned]
    stem = stage.file.path.stem
    return absolute(dump) / (stem if len(set(stems)) == len(stems) else f"{planned.index(stage) + 1}-{stem}")
