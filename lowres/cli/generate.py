"""`lowres generate`"""

from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.output import note
from lowres.config.locations import absolute, shown
from lowres.config.run_folder import ModelRecord, RunFolder
from lowres.config.settings import Dtype, Settings
from lowres.errors import LowresError


def generate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The output_dir of a finished stage.")],
    audio: Annotated[list[Path], typer.Argument(metavar="AUDIO...", help="Audio files.")],
    prompt: Annotated[str | None, typer.Option(help="What to ask. By default, the stage's data.prompt.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="By default, the stage's data.max_tokens.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
) -> None:
    """Print one answer for each clip, one a line."""
    folder = RunFolder.of_finished(absolute(run))
    if not folder.finished:
        raise LowresError(
            "there is no finished run here",
            where=shown(folder.path),
            fix="give the `output_dir` of a stage that has ended",
        )
    record = folder.read_record()
    asked = record.prompt if prompt is None else prompt
    if asked is None:
        raise LowresError("the stage has no `data.prompt` to use", fix='pass --prompt TEXT, or --prompt "" for none')

    from lowres.models.blueprint import Blueprint
    from lowres.models.pretrained import quieten_transformers
    from lowres.tasks.answering import Answerer, require_audible

    quieten_transformers()
    blueprint = Blueprint(record.model, record.lora)
    for clip in audio:
        require_audible(clip, blueprint)
    answerer = Answerer(blueprint, _settings(record, cpu), folder)
    for clip in audio:
        answer = answerer.answer(clip, asked, max_new_tokens or record.max_tokens)
        print("\\n".join(answer.text.splitlines()), flush=True)
        if not answer.complete:
            note(f"the answer for {clip} was cut at the token limit; see --max-new-tokens")


def _settings(record: ModelRecord, cpu: bool) -> Settings:
    from lowres.engines import cuda

    gpus = [] if cpu else cuda.visible_gpus()
    dtype: Dtype = record.dtype if gpus else "fp32"
    if dtype == "bf16" and not gpus[0].has_bf16:
        dtype = "fp16"
    if dtype != record.dtype:
        note(f"trained in {record.dtype}, answering in {dtype} on the {gpus[0].name if gpus else 'CPU'}")
    # The trained tensors were fitted to the quantized LLM, so it stays quantized.
    return Settings(device="cuda" if gpus else "cpu", dtype=dtype, quantization=record.quantization)
