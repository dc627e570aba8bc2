"""`lowres eval`"""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from lowres.cli.options import Assignments, Trusted
from lowres.cli.output import note, print_table, say
from lowres.errors import ExitCode, LowresError, counted
from lowres.files.atomic import temporary_folder, write_errors
from lowres.files.locations import absolute, is_on_hub, matching, shown
from lowres.launch.evaluated_stage import open_evaluated
from lowres.launch.evaluation import plan_evaluation
from lowres.launch.predictions_file import predictions_file, require_not_data
from lowres.launch.supervision.supervisor import supervise
from lowres.plan.plan import Plan
from lowres.run import metrics_log

_EDITS = ("substitution", "deletion", "insertion")


def evaluate(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run, a checkpoint, an export, or a stage file for its baseline.")
    ],
    data: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A test set. Repeatable. By default, the stage's dev set.")
    ] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Also score by this column's values.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each test set.")] = False,
    profile: Annotated[str | None, typer.Option(help="By default, all of this machine's GPUs, or its CPU.")] = None,
    predictions: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, in RUN/predictions/.")] = None,
    trusted: Trusted = False,
    assignments: Assignments = None,
) -> None:
    """Evaluate a model: its loss and the scores of its answers, or its task's own metrics."""
    given, note_once = assignments or [], cache(note)
    if data and any(text.partition("=")[0].strip() == "data.eval" for text in given):
        raise LowresError("--data and `--set data.eval` both name the test set", fix="give each with --data")
    for name in data or ():
        if not (is_on_hub(name) or absolute(name).exists() or matching(absolute(name))):
            raise LowresError(f"the data file {name} does not exist", where="--data", fix="check the path")
    evaluated = open_evaluated(absolute(run), given, note, trusted=trusted)
    written: set[Path] = set()
    with temporary_folder() as scratch:
        # All are planned first, so that a mistake in the last test set is found before any is answered.
        sets = [[f"data.eval={name}", *given] for name in data] if data else [given]
        plans = [
            plan_evaluation(evaluated, profile, overrides, by or (), scratch / str(at), note_once)
            for at, overrides in enumerate(sets)
        ]
        if predictions:
            require_not_data(predictions, "--predictions", [evaluated.original, *(it.stage for it in plans)], [run])
        for at, plan in enumerate(plans):
            supervise(plan, say)
            if not (events := list(metrics_log.events(plan.run.metrics, "eval"))):
                raise _unsaved("the metrics", scratch)
            name = data[at] if data else ", ".join(_manifests(plan))
            if as_json:
                _print_json(name, events[-1])
            else:
                print(f"{chr(10) * bool(at)}{name}\n" * (len(plans) > 1), end="")
                _print_tables(events[-1], ", ".join(plan.scored_by))
            if any(metrics_log.events(plan.run.metrics, "predictions_failed")):
                raise _unsaved("the predictions", scratch)
            answers = plan.run.predictions(0)
            if predictions and not answers.exists():
                note_once("these metrics need no answers, so --predictions is not written")
            target = absolute(predictions) if predictions else predictions_file(evaluated, plan.stage.data, answers)
            _save(answers, target, written if predictions else set())
            _save(plan.run.skipped, target.with_suffix(".skipped.jsonl"), written if predictions else set())


def _manifests(plan: Plan) -> list[str]:
    return [it.path if is_on_hub(it.path) else shown(Path(it.path)) for it in plan.stage.data.sources("eval")]


def _print_json(name: str, event: Mapping[str, Any]) -> None:
    details = {key: value for key, value in event.items() if key not in ("event", "step", "metrics", "format_version")}
    # A task's own metric keeps its name, whatever else has it.
    print(json.dumps({"data": name} | event["metrics"] | details | event["metrics"]), flush=True)


def _print_tables(event: Mapping[str, Any], column: str) -> None:
    metrics, intervals = event["metrics"], event.get("intervals", {})
    rows = [
        [name, _cell(value), " to ".join(map(_cell, intervals.get(name, ()))), _remark(name, event)]
        for name, value in metrics.items()
    ]
    print_table(["metric", "value", "95% interval" * bool(intervals), ""], rows)
    if groups := event.get("by"):
        names: Sequence[str] = list(dict.fromkeys(name for group in groups.values() for name in group))
        print()
        cells = [
            [" ".join(value.split()) or "(none)", *(_cell(it.get(name, "")) for name in names)]
            for value, it in groups.items()
        ]
        print_table([column, *names], cells)


def _remark(metric: str, event: Mapping[str, Any]) -> str:
    remarks = []
    if metric == "wer" and "words" in event:  # a task's own `wer` has no counts
        edits = ", ".join(counted(event[f"{kind}s"], kind) for kind in _EDITS)
        remarks.append(f"{edits} in {counted(event['words'], 'word')}")
    if metric == next(iter(event.get("intervals", ())), None):
        remarks.append(f"{event['cut_answers']:,} of {counted(event['rows'], 'answer')} cut at the token limit")
    return "; ".join(remarks)


def _cell(value: object) -> str:
    return "not finite" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def _unsaved(what: str, scratch: Path) -> LowresError:
    fix = "point TMPDIR at a writable folder with free space"
    return LowresError(f"{what} could not be saved", where=str(scratch.parent), fix=fix, exit_code=ExitCode.RUN_FAILED)


def _save(source: Path, target: Path, written: set[Path]) -> None:
    """Copy a file if it exists. If the target is among those `written` by this command, add to it."""
    if not source.exists():
        return
    with write_errors(target, "pass --predictions FILE"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as lines, target.open("ab" if target in written else "wb") as file:
            shutil.copyfileobj(lines, file)
    written.add(target)
    say(f"saved {shown(target)}")
