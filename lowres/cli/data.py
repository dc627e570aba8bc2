"""`lowres data`"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from lowres.cli.options import Assignments
from lowres.cli.output import note
from lowres.cli.shown_rows import as_seen, as_text, first_examples
from lowres.config.loading import load_stage
from lowres.config.stage import Stage
from lowres.data import checking
from lowres.data.augmentation import checked_noise
from lowres.data.checking import TASK_FORMAT, CheckedData
from lowres.data.order import epoch_length
from lowres.data.problems import REFUSALS
from lowres.data.statistics import Statistics, note_on_overlap, overlapping_rows, statistics
from lowres.errors import LowresError, counted
from lowres.files.locations import shown
from lowres.files.text import json_line
from lowres.launch.fetch import go_offline_if_fetched
from lowres.tasks.text_rules_cache import Rules, text_rules
from lowres.tasks.user.data import read_examples
from lowres.tasks.user.loading import locating_task_errors, make_task

app = typer.Typer(help="Check a stage's data, or show it as the model sees it.", no_args_is_help=True)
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
        read, rules = _reader(file.stage)
        splits: dict[str, CheckedData] = {name: read(name) for name in spec.splits}
        if spec.augment.noise:
            checked_noise(Path(spec.augment.noise.path))
    shared = overlapping_rows(splits["train"].index, splits["eval"].index) if spec.has_eval else []
    unchecked = [f"the text's length is not checked: {rules}"] if isinstance(rules, str) else []
    notes = [*unchecked, *(text for data in splits.values() for text in data.notes)]
    notes = list(dict.fromkeys([*notes, note_on_overlap(shared)] if shared else notes))
    found = {name: statistics(data.index, text_targets=not file.stage.model.codec) for name, data in splits.items()}
    if as_json:
        evaluation = asdict(found["eval"]) if spec.has_eval else None
        rows = [{"file": example["file"], "row": example["row"]} for example in shared]
        summary = asdict(found["train"]) | {"eval": evaluation, "in_both": rows, "notes": notes}
        of_stage = [{"file": str(file.path), "row": None, "reason": text, "kind": "note"} for text in unchecked]
        _print_json(summary, list(splits.values()), of_stage)
    else:
        for name, data in splits.items():
            print(*_summary_lines(name, data, found[name], has_tokens=not file.stage.task), sep="\n", flush=True)
    for text in notes:
        note(text)
    for data in splits.values():
        if error := data.refusal():
            raise error


@app.command()
def show(
    stage: Annotated[Path, typer.Argument(metavar="STAGE.yaml", help="A stage file.")],
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show of each file.")] = 3,
    evaluation: Annotated[bool, typer.Option("--eval", help="Show the dev set, in place of data.train.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each row.")] = False,
    assignments: Assignments = None,
) -> None:
    """Print the first rows as the model sees them: each clip's place and length, and which tokens are trained."""
    file = load_stage(stage, assignments or ())
    go_offline_if_fetched([file.stage], note)
    if evaluation and not file.stage.data.has_eval:
        raise LowresError("this stage has no dev set", where=shown(file.path), fix="leave out --eval")
    with file.document.locating_errors(), locating_task_errors(file.stage):
        read, rules = _reader(file.stage)
        if isinstance(rules, str):
            fix = "`lowres launch --dry-run` says how to mend that"
            raise LowresError(f"the rows cannot be shown without the model's tokenizer: {rules}", fix=fix)
        data = read("eval" if evaluation else "train")
    spell = rules.spelling() if rules else None
    for at, example in enumerate(first_examples(data.index, rows)):
        seen = as_seen(example, spell)
        print(json_line(seen) if as_json else "\n" * bool(at) + as_text(seen), end="", flush=True)
    for text in dict.fromkeys(data.notes):
        note(text)
    if error := data.refusal():
        raise error


def _reader(stage: Stage) -> tuple[Callable[[Any], CheckedData], Rules | str | None]:
    """Return what reads a split, and a built-in model's rules or the reason why they could not be read."""
    if stage.task:
        return partial(read_examples, make_task(stage), stage.data), None
    rules = text_rules(stage)
    return partial(checking.check if isinstance(rules, str) else rules.check, stage.data), rules


def _print_json(summary: dict[str, object], splits: list[CheckedData], of_stage: list[dict[str, Any]]) -> None:
    """Print the summary, problems and warnings as one JSON object. The lists are streamed: they may hold every row."""
    sys.stdout.write(json.dumps({"format_version": 1, **summary}).removesuffix("}"))
    listings = dict.fromkeys(manifest.problems.listing for data in splits for manifest in data.manifests)

    def of_rows(*, refused: bool) -> Iterator[str]:
        for listing in listings:
            with Path(listing).open() as lines:
                yield from (line.rstrip() for line in lines if (json.loads(line)["kind"] in REFUSALS) == refused)

    of_files = dict.fromkeys(map(json.dumps, chain(of_stage, *(data.file_warnings() for data in splits))))
    for name, items in (("problems", of_rows(refused=True)), ("warnings", chain(of_rows(refused=False), of_files))):
        sys.stdout.write(f', "{name}": [')
        sys.stdout.writelines(", " * bool(at) + item for at, item in enumerate(items))
        sys.stdout.write("]")
    print("}", flush=True)


def _summary_lines(name: str, data: CheckedData, found: Statistics, *, has_tokens: bool) -> Iterator[str]:
    has_audio = found.clips or data.manifests[0].format != TASK_FORMAT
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
    if has_tokens and found.most_tokens:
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
