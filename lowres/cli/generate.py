"""`lowres generate`"""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note
from lowres.data.audio import whole
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.run.exports import find_trained


def generate(
    run: Run,
    audio: Annotated[list[Path], typer.Argument(metavar="AUDIO...", help="Audio files.")],
    prompt: Annotated[str | None, typer.Option(help="What to ask. By default, the stage's data.prompt.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="By default, the stage's data.max_tokens.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
    trusted: Trusted = False,
) -> None:
    """Print the model's answer for each clip, one per line."""
    saved = find_trained(run, note, trusted=trusted)
    record = saved.record
    if prompt is None and record.prompt is None:
        raise LowresError("the stage has no `data.prompt` to use", fix='pass --prompt TEXT, or --prompt "" for none')
    lengths = [whole(clip).samples for clip in audio]

    from lowres.inference.model import TrainedModel, check_clip_length, settings_for
    from lowres.models.model_builder import ModelBuilder
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    builder = ModelBuilder.of(record)
    for clip, samples in zip(audio, lengths, strict=True):
        check_clip_length(samples, builder, shown(clip), note)
    warnings.filterwarnings("ignore", ".*so it is cut")  # the loop above has already printed this
    model = TrainedModel(record, saved, settings_for(record, note, cpu=cpu))
    for clip in audio:
        answer = model.answer(clip, prompt, max_new_tokens)
        print("\\n".join(answer.text.splitlines()), flush=True)
        if not answer.complete:
            note(f"the answer for {clip} was cut at the token limit; see --max-new-tokens")
