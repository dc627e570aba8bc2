"""`lowres generate`"""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note
from lowres.config.stage import SpeechTask
from lowres.data.audio import whole
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.run.exports import find_trained


def generate(
    run: Run,
    audio: Annotated[list[Path], typer.Argument(metavar="AUDIO...", help="Audio files.")],
    prompt: Annotated[
        str | None,
        typer.Option(help="What to ask; by default, the stage's data.prompt. For Whisper, the text before the audio."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="By default, the stage's data.max_tokens.")] = None,
    language: Annotated[str | None, typer.Option(help="For Whisper. By default, the trained one.")] = None,
    task: Annotated[SpeechTask | None, typer.Option(help="For Whisper. By default, the trained one.")] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="For Whisper: print each segment's file, start, end and text.")
    ] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
    trusted: Trusted = False,
) -> None:
    """Print the model's answer for each clip, one per line."""
    saved = find_trained(run, note, trusted=trusted)
    record = saved.record
    if not record.labels and (language or task or timestamps):
        raise LowresError("--language, --task and --timestamps are only for Whisper", fix="leave them out")
    if not record.labels and prompt is None and record.prompt is None:
        raise LowresError("the stage has no `data.prompt` to use", fix='pass --prompt TEXT, or --prompt "" for none')
    lengths = [whole(clip).samples for clip in audio]

    from lowres.inference.loading import load_model
    from lowres.inference.model import check_clip_length, settings_for
    from lowres.inference.whisper import TrainedWhisper
    from lowres.models.builders import builder_of
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    builder = builder_of(record)
    for clip, samples in zip(audio, lengths, strict=True):
        check_clip_length(samples, builder, shown(clip), note)
    warnings.filterwarnings("ignore", ".*the clip lasts")  # the loop above has already printed these
    model = load_model(record, saved, settings_for(record, note, cpu=cpu))
    for clip in audio:
        if isinstance(model, TrainedWhisper):
            text, segments, complete = model.transcript(
                clip, prompt, max_new_tokens, language, task, timestamps=timestamps
            )
            lines = [f"{clip}\t{it.start:.2f}\t{it.end:.2f}\t{it.text}" for it in segments] if timestamps else [text]
        else:
            text, complete = model.answer(clip, prompt, max_new_tokens)
            lines = [text]
        for line in lines:
            print("\\n".join(line.splitlines()), flush=True)
        if not complete:
            note(f"the answer for {clip} was cut at the token limit; see --max-new-tokens")
