"""`lowres generate`"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lowres.cli.options import Run, Trusted
from lowres.cli.output import note, progress_bar, say
from lowres.config.stage import SpeechTask
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.inference.inputs import InputReader, is_manifest
from lowres.inference.outputs import SUBTITLE_SUFFIXES, Lines, Output, file_output, require_known_suffix
from lowres.inference.questions import DEFAULT_BATCH_SIZE, Decoding, Question, Transcript, no_prompt_error
from lowres.inference.task_outputs import TaskOutput
from lowres.launch.evaluated_stage import data_spec_for_generation
from lowres.launch.fetch import go_offline_if_fetched
from lowres.launch.predictions_file import require_not_data
from lowres.run.exports import find_trained, stage_of_task
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel


def generate(
    run: Run,
    audio: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Audio files, folders of them, or manifests.")],
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .jsonl, .csv, .srt or .vtt file, in place of standard output; or a folder for a task's sound.",
        ),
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
    if saved.record.task:
        given = {"prompt": prompt, "max-new-tokens": max_new_tokens, "max-seconds": max_seconds, "language": language}
        given |= {"task": task, "input": spoken, "transcriber": transcriber}
        flags = {name: value is not None for name, value in given.items()}
        flags |= {"num-beams": num_beams != 1, "batch-size": batch_size != DEFAULT_BATCH_SIZE, "timestamps": timestamps}
        if refused := [f"--{name}" for name, is_set in flags.items() if is_set]:
            raise LowresError(f"the run of a task takes no {' or '.join(refused)}", fix="leave that out")
        return _generate_with_task(saved, audio, output, assignments or (), cpu=cpu)
    if saved.record.model.codec:
        raise LowresError(
            "this model makes audio, and does not listen", where=shown(saved.path), fix="use `lowres speak`"
        )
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
    writer = files or Lines(names=_needs_names(audio), timestamps=timestamps)
    _require_questions(inputs)
    if whisper := next(filter(None, (decoding.transcriber_of(it, saved.record) for it in questions)), None):
        note(f'the input for a clip is its transcript by {whisper}; --input "" leaves it out')

    from lowres.inference.loading import load_model
    from lowres.inference.model import TrainedModel, settings_for
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    model = load_model(saved.record, saved, settings_for(saved.record, note, cpu=cpu))
    assert isinstance(model, TrainedModel)
    with progress_bar("answered", len(questions)) as advance:
        answered = _write_all(inputs, model.answers(questions, decoding, note, advance), writer)
    _conclude(files.written if files else set(), answered, len(inputs))


def _generate_with_task(
    saved: SavedModel, audio: list[Path], output: Path | None, assignments: Sequence[str], *, cpu: bool
) -> None:
    stage = stage_of_task(saved)
    if output:
        require_not_data(output, "--output", [stage, stored_stage(saved.run)], audio)
    spec = data_spec_for_generation(saved, assignments)
    reader = InputReader(saved.record.prompt, False, lambda: spec, cache(note), spec.channel, keeps_text=True)
    inputs = [it for path in audio for it in reader.read(path)]
    questions = [it for it in inputs if isinstance(it, Question)]
    writer = TaskOutput(output, questions, names=_needs_names(audio))
    _require_questions(inputs)
    go_offline_if_fetched([stage], note)

    from lowres.inference.task import TrainedTask
    from lowres.models.pretrained import silence_transformers

    silence_transformers()
    model = TrainedTask(saved, stage, note, cpu=cpu)
    with progress_bar("answered", len(questions)) as advance:
        answered = _write_all(inputs, model.answers(questions, advance), writer)
    _conclude(writer.written, answered, len(inputs))


def _needs_names(audio: list[Path]) -> bool:
    return any(path.is_dir() or is_manifest(path) for path in audio)


def _require_questions(inputs: list[Question | LowresError]) -> None:
    """Name the inputs that cannot be read, and stop if there are no others."""
    for error in (it for it in inputs if isinstance(it, LowresError)):
        say(f"error: {error}")
    if not any(isinstance(it, Question) for it in inputs):
        raise LowresError("there is nothing to answer", fix="give audio files, folders of them, or manifests")


def _write_all(
    inputs: list[Question | LowresError], results: Iterator[tuple[Question, Any]], writer: Output | TaskOutput
) -> int:
    """Write each question's result in the order of the inputs, and return how many have one."""
    answered = 0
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
        if isinstance(result, Transcript) and not result.complete:
            note(f"the answer for {given.where} was cut at the token limit; see --max-new-tokens")
    return answered


def _conclude(written: set[Path], answered: int, inputs: int) -> None:
    for path in sorted(written):
        say(f"saved {shown(path)}")
    if failed := inputs - answered:
        problem = f"{failed:,} of {counted(inputs, 'input')} could not be answered"
        raise LowresError(problem, fix="each is named above; mend those, and give them again")
