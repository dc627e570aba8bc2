"""What `lowres launch --dry-run` prints and dumps."""

import json
from pathlib import Path

from lowres.cli.output import note
from lowres.errors import LowresError
from lowres.files.locations import absolute, shown
from lowres.launch.configs import NodeAddress, prepare_launch, scratch_folder
from lowres.launch.machine.preflight import cache_shortfall
from lowres.launch.planning import PlannedStage
from lowres.run.folder import RunFolder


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
        # The printed command needs its files somewhere, and a dry run leaves `output_dir` alone.
        return scratch_folder(stage.plan.model_dump_json())
    if len(planned) == 1:
        return absolute(dump)
    stems = [other.file.path.stem for other in planned]
    stem = stage.file.path.stem
    return absolute(dump) / (stem if len(set(stems)) == len(stems) else f"{planned.index(stage) + 1}-{stem}")
