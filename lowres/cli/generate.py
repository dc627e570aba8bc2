"""`lowres generate`"""

from functools import cache, partial
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note, progress_bar, say
from lowres.config.stage import SpeechTask
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.inference.inputs import InputReader, is_manifest
from lowres.inference.outputs import SUBTITLE_SUFFIXES, Lines, file_output, require_known_suffix
from lowres.inference.questions import DEFAULT_BATCH_SIZE, Decoding, Question, no_prompt_error
from lowres.launch.evaluated_stage import data_spec_for_generation
from lowres.launch.predictions_file import require_not_data
from lowres.run.exports import find_trained
from lowres.run.moved import stored_stage


def generate(
    run: Run,
    audio: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Audio files, folders of them, or manifests.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .jsonl, .csv, .srt or .vtt file, in place of standard output."),
    ] = None,
    prompt: Annotated[
        str | None,
        typer.Option(help="What to ask; by default, the stage's data.prompt. For Whisper, the text before the audio."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="By default, the stage's data.max_tokens.")] = None,
    num_beams: Annotated[int, typer.Option(min=1, help="Above 1, use beam search.")] = 1,
    batch_size: Annotated[int, typer.Option(min=1, help="It is halved if memory runs out.")] = DEFAULT_BATCH_SIZE,
    max_seconds: Annotated[float | None, typer.Option(help="Cut a longer recording at its pauses.")] = None,
    language: Annotated[str | None, typer.Option(help="For Whisper and Voxtral. By default, the trained one.")] = None,
    task: Annotated[SpeechTask | None, typer.Option(help="For Whisper. By default, the trained one.")] = None,
    spoken: Annotated[
        str | None,
        typer.Option("--input", help='For LTU-AS: the spoken words, or "" for none. By default, a transcript.'),
    ] = None,
    transcriber: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="For LTU-AS: the Whisper that transcribes. By default, model.encoder."),
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Print each segment's file, start, end and text.")
    ] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use the CPU even if there is a GPU.")] = False,
    trusted: Trusted = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="data.KEY=VALUE", help="How to read a manifest. Repeatable.")
    ] = None,
) -> None:
    """Answer for each recording. One that cannot be read is named, and the exit code is then 2."""
    saved = find_trained(run, note, trusted=trusted)
    is_whisper, stage = bool(saved.record.labels), stored_stage(saved.run)
    transcribes = is_whisper or bool(saved.record.model.language)
    if (task and not is_whisper) or (language and not transcribes):
        problem = "--language and --task are only for Whisper, and --language for Voxtral's transcription mode"
        raise LowresError(problem, fix="leave them out")
    if output:
        require_known_suffix(output)
        require_not_data(output, "--output", [stage], audio)
    subtitles = bool(output and output.suffix.lower() in SUBTITLE_SUFFIXES)
    decoding = Decoding(
        language, task, max_new_tokens, num_beams, batch_size, max_seconds, spoken, transcriber, timestamps, subtitles
    )
    decoding.require_valid()
    decoding.require_suitable(saved.record)
    prompt = saved.record.prompt if prompt is None and not transcribes else prompt
    data_spec = cache(partial(data_spec_for_generation, saved, assignments or ()))
    # With `--set`, the keys are read at once: a mistake in them is not one input's.
    spec = data_spec() if assignments else stage and stage.data
    is_ltu_as = saved.record.model.architecture == "ltu-as"
    reader = InputReader(prompt, transcribes, data_spec, cache(note), spec.channel if spec else None, is_ltu_as)
    inputs = [it for path in audio for it in reader.read(path)]
    if subtitles:  # cues must be in order of time
        inputs.sort(key=lambda it: (it.name, it.fields.get("start", 0)) if isinstance(it, Question) else (Path(), 0))
    questions = [it for it in inputs if isinstance(it, Question)]
    if prompt is None and not transcribes and not all(it.fields.get("prompt") for it in questions):
        raise no_prompt_error('pass --prompt TEXT, or --prompt "" for none')
    files = output and file_output(output, questions, timestamps=timestamps)
    writer = files or Lines(names=any(path.is_dir() or is_manifest(path) for path in audio), timestamps=timestamps)
    for error in (it for it in inputs if isinstance(it, LowresError)):
        say(f"error: {error}")
    if not questions:
        raise LowresError("there is nothing to answer", fix="give audio files, folders of them, or manifests")
    if whisper := next(filter(None, (decoding.transcriber_of(it, saved.record) for it in questions)), None):
        note(f'the input for a clip is its transcript by {whisper}; --input "" leaves it out')

    from lowres.inference.loading import load_model
    from lowres.inference.model import settings_for
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    model, answered = load_model(saved.record, saved, settings_for(saved.record, note, cpu=cpu)), 0
    with progress_bar("answered", len(questions)) as advance:
        results = model.answers(questions, decoding, note, advance)
        for given in inputs:
            result = next(results)[1] if isinstance(given, Question) else given
            if isinstance(result, LowresError):
                if result is not given:
                    say(f"error: {result}")
                writer.skip()
                continue
            assert isinstance(given, Question)
            writer.write(given, result)
            answered += 1
            if not result.complete:
                note(f"the answer for {given.where} was cut at the token limit; see --max-new-tokens")
    for path in sorted(files.written) if files else ():
        say(f"saved {shown(path)}")
    if failed := len(inputs) - answered:
        problem = f"{failed:,} of {counted(len(inputs), 'input')} could not be answered"
        raise LowresError(problem, fix="each is named above; mend those, and give them again")
