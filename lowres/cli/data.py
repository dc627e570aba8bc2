"""`lowres data`"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from lowres.cli.options import Assignments
from lowres.cli.output import note
from lowres.config.loading import load_stage
from lowres.config.stage import Stage
from lowres.data import checking
from lowres.data.augmentation import checked_noise
from lowres.data.checking import TASK_FORMAT, CheckedData
from lowres.data.order import epoch_length
from lowres.data.statistics import Statistics, note_on_overlap, overlapping_rows, statistics
from lowres.errors import counted
from lowres.files.locations import shown
from lowres.launch.fetch import go_offline_if_fetched
from lowres.tasks.text_rules_cache import text_rules
from lowres.tasks.user.data import read_examples
from lowres.tasks.user.loading import locating_task_errors, make_task

app = typer.Typer(help="Check a stage's data.", no_args_is_help=True)
_BAR_WIDTH = 40


@app.command()
def check(
    stage: Annotated[Path, typer.Argument(metavar="STAGE.yaml", help="A stage file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    assignments: Assignments = None,
) -> None:
    """Show each row's problems, and the clips' lengths. Exits with 2 if a launch would refuse the data."""
    file = load_stage(stage, assignments or ())
    go_offline_if_fetched([file.stage], note)
    spec = file.stage.data
    with file.document.locating_errors(), locating_task_errors(file.stage):
        read, notes = _reader(file.stage)
        splits: dict[str, CheckedData] = {name: read(name) for name in spec.splits}
        if spec.augment.noise:
            checked_noise(Path(spec.augment.noise.path))
    shared = overlapping_rows(splits["train"].index, splits["eval"].index) if spec.has_eval else []
    notes += [text for data in splits.values() for text in data.notes] + ([note_on_overlap(shared)] if shared else [])
    if as_json:
        evaluation = asdict(statistics(splits["eval"].index)) if spec.has_eval else None
        rows = [{"file": example["file"], "row": example["row"]} for example in shared]
        summary = asdict(statistics(splits["train"].index)) | {"eval": evaluation, "in_both": rows}
        _print_json(summary, list(splits.values()))
    else:
        for name, data in splits.items():
            print(*_summary_lines(name, data, statistics(data.index)), sep="\n", flush=True)
    for text in dict.fromkeys(notes):
        note(text)
    for data in splits.values():
        if error := data.refusal():
            raise error


def _reader(stage: Stage) -> tuple[Callable[[Any], CheckedData], list[str]]:
    if stage.task:
        return partial(read_examples, make_task(stage), stage.data), []
    rules = text_rules(stage)
    if isinstance(rules, str):
        return partial(checking.check, stage.data), [f"the text's length is not checked: {rules}"]
    return partial(rules.check, stage.data), []


def _print_json(summary: dict[str, object], splits: list[CheckedData]) -> None:
    """Print the summary, problems and warnings as one JSON object. The lists are streamed: they may hold every row."""
    sys.stdout.write(json.dumps({"format_version": 1, **summary}).removesuffix("}"))
    listings = dict.fromkeys(manifest.problems.listing for data in splits for manifest in data.manifests)
    for name, is_warning in (("problems", False), ("warnings", True)):
        sys.stdout.write(f', "{name}": [')
        separator = ""
        for listing in listings:
            with Path(listing).open() as lines:
                for line in lines:
                    if (json.loads(line)["kind"] in ("misstated", "spelt_out")) == is_warning:
                        sys.stdout.write(separator + line.rstrip())
                        separator = ", "
        sys.stdout.write("]")
    print("}", flush=True)


def _summary_lines(name: str, data: CheckedData, found: Statistics) -> Iterator[str]:
    has_audio = data.manifests[0].format != TASK_FORMAT
    audio = f", with {_duration(found.seconds)} of audio" if has_audio else ""
    yield f"data.{name}: {counted(found.rows, 'usable row')}{audio}"
    for manifest, weight in zip(data.manifests, data.weights, strict=True):
        weighted = f", weight {weight:g}" if weight != 1 else ""
        yield f"  from     {shown(Path(manifest.file))} ({manifest.format}): {counted(manifest.rows, 'row')}{weighted}"
    if epoch_length(data.index) != found.rows:
        yield f"  epoch    {counted(epoch_length(data.index), 'example')}"
    if not has_audio:
        return
    yield f"  clips    {found.clips:,} ({_duration(found.clip_seconds)}); {found.rows_per_clip:.1f} rows a clip"
    if found.most_tokens:
        yield f"  text     up to {found.most_tokens:,} tokens"
    for number, bar in enumerate(found.histogram):
        length = -(-bar["rows"] * _BAR_WIDTH // max(other["rows"] for other in found.histogram))
        span = f"{bar['from_seconds']:6.2f} to {bar['to_seconds']:6.2f} s"
        yield f"  {'' if number else 'lengths':<8}{span} {bar['rows']:>10,} {'#' * int(length)}".rstrip()
    if found.outliers:
        yield f"  outliers {counted(found.outliers, 'row')} far longer than the rest; the longest:"
        for row in found.longest_outliers:
            yield f"           {shown(Path(str(row['file'])))}:{row['row']}: {row['seconds']:.2f} s"


def _duration(seconds: float) -> str:
    if seconds < 3600:
        return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:,.1f} hours"
