"""`lowres launch`"""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Assignments, Cpu, MainNode, NoData, NodeRank, ProfileName, Stages
from lowres.cli.output import note, say
from lowres.config.loading import ProfileFile, StageFile, load_profile, load_stage
from lowres.config.sizes import memory_cap
from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.launch.cluster import slurm
from lowres.launch.cluster.multinode import follow, lead_cluster
from lowres.launch.cluster.placement import find_address
from lowres.launch.configs import NodeAddress, prepare_launch, scratch_folder
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.machine.preflight import cache_shortfall, require_machine, require_resources
from lowres.launch.planning import PlannedStage, plan_stages
from lowres.launch.stage_order import check_sequence
from lowres.launch.supervision.watchdog import stall_seconds
from lowres.launch.training import Training, prepare_run_folder
from lowres.plan.explain import does_not_fit_error
from lowres.plan.plan import Plan
from lowres.run.folder import RunFolder
from lowres.run.lock import locked


def launch(
    stages: Stages,
    profile: ProfileName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, configs and command, and stop.")] = False,
    dump: Annotated[Path | None, typer.Option(metavar="DIR", help="With --dry-run: write the configs here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="With --dry-run: print only each plan, as JSON.")] = False,
    no_data: NoData = False,
    cpu: Cpu = False,
    restart: Annotated[
        bool, typer.Option("--restart", help="Set each stage's earlier run aside, and start over.")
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
    batch = for_slurm or submit
    if batch and (dry_run or node_rank is not None):
        raise LowresError("--dry-run and --node-rank do not go with Slurm's script", fix="--slurm alone trains nothing")
    if for_slurm and restart and not submit:
        raise LowresError("a script with --restart would start over at each requeue", fix="add --submit")
    source = load_profile(profile, assignments or ())
    files = [load_stage(path, assignments or (), need_data=not no_data) for path in stages]
    check_sequence(files, source, dry_run=dry_run)
    address = find_address(source.profile.nodes, node_rank, main_node, required=not (dry_run or batch))
    # Read these environment variables now, so that a mistake is reported once and not by each worker.
    memory_cap()
    stall_seconds()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # SIGUSR1 asks for a checkpoint, and there is none to save yet
    go_offline_if_fetched([file.stage for file in files], note)
    if dry_run:
        planned = plan_stages(files, source, rehearse=cpu, dry_run=True, no_data=no_data, restart=restart)
        show_plans(planned, dump, address, as_json=as_json)
        if too_large := next((stage for stage in planned if stage.plan.fits is False), None):
            raise does_not_fit_error(too_large.plan, shown(too_large.file.path))
    elif batch:
        flags = [f"--profile={profile}", *(f"--set={text}" for text in assignments or ()), *["--cpu"] * cpu]
        flags += [f"--main-node={main_node}"] if main_node else []
        requested = source.profile.changed(device="cpu") if cpu else source.profile
        script = slurm.sbatch_script(requested, f"lowres-{stages[0].stem}", [*flags, "--", *map(str, stages)])
        for stage in _plan_or_refuse(files, source, cpu, restart):
            stage.announce(say, note)
        print(_submit(script, files, restart) if submit else script.removesuffix("\n"))
    elif address.rank:
        _follow(files, source, address, cpu)
    else:
        with lead_cluster(address, source.profile.nodes) as cluster:
            source = source if cpu else require_machine(source, note)
            for stage in _plan_or_refuse(files, source, cpu, restart):
                Training(source, cluster, cpu, say, note).train_if_unfinished(stage, restart=restart)


def _plan_or_refuse(files: list[StageFile], source: ProfileFile, rehearse: bool, restart: bool) -> list[PlannedStage]:
    planned = plan_stages(files, source, rehearse=rehearse, dry_run=False, restart=restart)
    for stage in planned:
        if stage.plan.fits is False and (restart or not stage.plan.run.finished):
            stage.announce(say, note)
            raise does_not_fit_error(stage.plan, shown(stage.file.path))
    return planned


def _runs(files: list[StageFile]) -> list[RunFolder]:
    return [RunFolder(Path(file.stage.output_dir)) for file in files]


def _submit(script: str, files: list[StageFile], restart: bool) -> str:
    for run in _runs(files) if restart else ():
        with locked(run, "launcher"):
            prepare_run_folder(run, note, restart=True)
    return slurm.submit(script)


def _follow(files: list[StageFile], source: ProfileFile, address: NodeAddress, rehearse: bool) -> None:
    def preflight(plan: Plan | None) -> None:
        if plan:
            require_resources(plan, note)
        elif not rehearse:
            require_machine(source, note)

    say(f"node {address.rank}: following node 0, at {address.host_and_port}, which logs the run")
    raise typer.Exit(follow(address, _runs(files), preflight))


def show_plans(planned: list[PlannedStage], dump: Path | None, address: NodeAddress, *, as_json: bool) -> None:
    for stage in planned:
        folder = _dump_folder(stage, planned, dump)
        if RunFolder(folder).metrics.exists():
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
