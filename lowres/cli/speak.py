"""`lowres speak`"""

from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note, progress_bar
from lowres.config.sampling import Sampling
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.wav_files import write_wav
from lowres.errors import LowresError
from lowres.files.atomic import write_errors
from lowres.files.locations import absolute, shown
from lowres.inference.speakers import chosen_speaker, require_texts
from lowres.run.exports import find_trained

_USUAL = Sampling()


def speak(
    run: Run,
    texts: Annotated[list[str], typer.Argument(metavar="TEXT...", help="What to say; each gives one file.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder for 0.wav, 1.wav and so on.")],
    speaker: Annotated[str | None, typer.Option(help="By default, the one with the most training rows.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed, speaker and text give the same sound.")] = _USUAL.seed,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = _USUAL.temperature,
    top_k: Annotated[int, typer.Option(help="Draw from this many of the likeliest tokens.")] = _USUAL.top_k,
    max_seconds: Annotated[float | None, typer.Option(help="By default, the stage's data.max_seconds.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
    trusted: Trusted = False,
) -> None:
    """Make audio from text, with a model that was trained with model.codec."""
    saved, sampling = find_trained(run, note, trusted=trusted), Sampling(seed, temperature, top_k, max_seconds)
    if not saved.record.model.codec:
        problem, fix = "this model has no `model.codec`, so it does not speak", "use `lowres generate`"
        raise LowresError(problem, where=shown(saved.path), fix=fix)
    sampling.require_valid()
    require_texts(texts)
    speaker = chosen_speaker(saved.record, speaker, note)
    output = absolute(output)
    if has_audio_suffix(output.name) and not output.is_dir():
        raise LowresError("--output is a folder, with a file for each text", where=shown(output), fix="name a folder")
    paths = [output / f"{number}.wav" for number in range(len(texts))]
    for path in filter(Path.exists, paths):  # recordings are often named like this too
        raise LowresError("something is there already", where=shown(path), fix="remove it, or name another --output")
    with write_errors(output, "name a folder that can be written to"):
        output.mkdir(parents=True, exist_ok=True)

    from lowres.inference.codec_lm import TrainedCodecLm
    from lowres.inference.loading import load_model
    from lowres.inference.model import settings_for
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    model = load_model(saved.record, saved, settings_for(saved.record, note, cpu=cpu))
    assert isinstance(model, TrainedCodecLm)
    with progress_bar("spoke", len(texts)) as advance:
        for path, sound in zip(paths, model.sounds(texts, speaker, sampling, note), strict=True):
            write_wav(path, *sound)
            advance(1)
    print(*map(shown, paths), sep="\n")
