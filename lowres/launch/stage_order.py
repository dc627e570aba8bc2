"""Check a launch's stages before planning: their tuning, their output folders and their order."""

from collections.abc import Sequence
from pathlib import Path

from lowres.config.loading import ProfileFile, StageFile
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.launch.importing import is_external_checkpoint
from lowres.launch.parents import parent_path
from lowres.run.folder import RunFolder
from lowres.run.saved_model import has_weights, no_weights_error


def check_sequence(files: Sequence[StageFile], source: ProfileFile, *, dry_run: bool) -> None:
    outputs = [Path(file.stage.output_dir) for file in files]
    for position, file in enumerate(files):
        with file.document.locating_errors():
            _check_tuning(file, source)
            _check_output(outputs[position], outputs[:position])
            if file.stage.init_from and not is_external_checkpoint(Path(file.stage.init_from)):
                parent = parent_path(file.stage.init_from)
                _check_parent(parent, outputs[:position], outputs[position:], dry_run)


def _check_tuning(file: StageFile, source: ProfileFile) -> None:
    required = file.stage.tuning
    if required and required != source.profile.tuning:
        raise LowresError(
            f"the stage requires `tuning: {required}`, and the profile `{source.name}` has `{source.profile.tuning}`",
            key="tuning",
            fix=f"pass `--set profile.tuning={required}`, or choose another profile",
        )


def _check_output(output: Path, earlier: list[Path]) -> None:
    if output in earlier:
        raise LowresError(f"an earlier stage also writes to {shown(output)}", key="output_dir", fix="give each its own")
    if output.exists() and not output.is_dir():
        raise LowresError(f"{shown(output)} is a file", key="output_dir", fix="name a folder")


def _check_parent(parent: Path, earlier: list[Path], later: list[Path], dry_run: bool) -> None:
    run = RunFolder.of(parent)
    if run.path in later or any(run == RunFolder(output).best for output in later):
        raise LowresError(
            f"`init_from` is in {shown(run.home.path)}, the `output_dir` of this stage or of a later one",
            key="init_from",
            fix="give each stage its own `output_dir`, and list the stages in order",
        )
    if any(run == RunFolder(output).best for output in earlier) or (run.path in earlier and parent != run.path):
        raise LowresError(
            "a stage's best weights and its checkpoints are only known once it has been trained",
            key="init_from",
            fix="launch that stage first, and then this one by itself",
        )
    # A dry run may look at a later stage before the earlier ones exist.
    if not (parent in earlier or has_weights(parent) or RunFolder(later[0]).initial.finished or dry_run):
        raise no_weights_error(parent, "init_from")
