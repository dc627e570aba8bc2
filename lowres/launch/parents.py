"""Find the weights that a stage starts from."""

from collections.abc import Callable, Mapping
from pathlib import Path

from lowres.config.stage import Stage
from lowres.run.changes import saved_record
from lowres.run.folder import RunFolder
from lowres.run.lineage import StageOutput
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel, has_weights, open_saved


def parent_path(init_from: str) -> Path:
    """Return the run or checkpoint that `init_from` names. It may name a run by its `final` folder."""
    path = Path(init_from)
    return RunFolder.of(path).path if path.name == "final" else path


def find_parent(
    stage: Stage, outcomes: Mapping[Path, StageOutput], note: Callable[[str], None], *, resumes: bool
) -> StageOutput | None:
    """Return what `init_from` holds, or will hold if it is among the `outcomes`. Return None if it has nothing yet."""
    if not stage.init_from:
        return None
    path = parent_path(stage.init_from)
    if resumes and (copy := _own_copy(stage, path, listed=path in outcomes)):
        note(f"this run began from step {copy.record.learnt['step']} of `init_from`, and keeps to its copy of that")
        return StageOutput.of(copy)
    if path in outcomes:
        return outcomes[path]
    return StageOutput.of(open_saved(path, note)) if has_weights(path) else None


def _own_copy(stage: Stage, path: Path, *, listed: bool) -> SavedModel | None:
    """Return the run's copy of the weights that it began from, unless `init_from` now stands for another run."""
    run = RunFolder(Path(stage.output_dir))
    if not (run.initial.finished and (before := stored_stage(run)) and before.init_from):
        return None
    copy, named_before = open_saved(run.initial.path, print), parent_path(before.init_from)
    if now := saved_record(RunFolder.of(path)):
        return copy if named_before == path and now.run_id == copy.record.run_id else None
    # That run was deleted. If this launch trains it again, its new weights are meant.
    return copy if named_before.name == path.name and not listed else None
