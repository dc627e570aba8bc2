"""`lowres export`"""

import logging
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note
from lowres.errors import ExitCode, LowresError, suggest
from lowres.files.atomic import atomic_write
from lowres.files.locations import absolute, shown
from lowres.launch.fetch import go_offline_if_fetched
from lowres.run.exports import ExportFormat, find_trained, stage_of_task

_FORMATS = get_args(ExportFormat)


def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Add the adapters into the model's own weights.")] = False,
    kind: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="FORMAT",
            autocompletion=lambda: list(_FORMATS),
            help="transformers, vllm, gguf (llama.cpp), ctranslate2 (faster-whisper), ggml (whisper.cpp), "
            "or one of a task's own formats.",
        ),
    ] = "transformers",
    trusted: Trusted = False,
) -> None:
    """Export a trained model to a folder that works without the run folder."""
    saved = find_trained(run, note, trusted=trusted)
    folder = absolute(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LowresError("something is there already", where=shown(folder), fix="name a new or empty folder")
    if stage := stage_of_task(saved) if saved.record.task else None:
        if merge:
            raise LowresError("--merge is for adapters, and this is the run of a task", fix="leave it out")
        go_offline_if_fetched([stage], note)
    elif kind not in _FORMATS:
        raise LowresError(f"a built-in model has no --format {kind}", fix=suggest(kind, _FORMATS))

    from safetensors import SafetensorError

    from lowres.inference.export.formats import export_as
    from lowres.inference.task import export_task
    from lowres.models.pretrained import silence_transformers, source_of

    silence_transformers()
    logging.getLogger("DeepSpeed").disabled = True  # saving a model imports it, and it warns on standard output
    try:
        with atomic_write(folder) as partial:
            partial.mkdir(parents=True)
            if stage:
                export_task(saved, stage, partial, kind)
            else:
                export_as(cast(ExportFormat, kind), saved, partial, note, merge=merge)
    except LowresError as error:
        error.where = error.where or shown(saved.path)
        raise
    except (OSError, SafetensorError) as error:
        fix = "check that there is room there, and that the base models can be reached"
        raise LowresError(
            f"cannot export: {error}", where=shown(folder), fix=fix, exit_code=ExitCode.RUN_FAILED
        ) from error
    record = saved.record
    if (
        record.quantization != "none"
        and (record.model.pretrained or kind != "transformers")
        and not source_of(record.model, "pretrained" if record.model.pretrained else "llm").nf4
    ):
        note(f"it was trained in {record.quantization}, so answers may differ with the unquantized model")
    print(shown(folder))
