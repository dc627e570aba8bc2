"""`lowres eval`"""

import json
import shutil
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Assignments, Run, Trusted
from lowres.cli.output import note, print_table, say
from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import temporary_folder, write_errors
from lowres.files.locations import absolute, shown
from lowres.launch.evaluation import plan_evaluation
from lowres.launch.predictions_file import predictions_file
from lowres.launch.supervision.supervisor import supervise
from lowres.run import metrics_log
from lowres.run.exports import require_trust
from lowres.run.saved_model import open_saved


def evaluate(
    run: Run,
    data: Annotated[str | None, typer.Option(metavar="FILE", help="By default, the stage's data.eval.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    profile: Annotated[str | None, typer.Option(help="By default, all of this machine's GPUs, or its CPU.")] = None,
    predictions: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, in RUN/predictions/.")] = None,
    trusted: Trusted = False,
    assignments: Assignments = None,
) -> None:
    """Evaluate a trained run: loss, WER, CER and exact match, or its task's own metrics."""
    saved = open_saved(absolute(run), note)
    require_trust(saved.record, saved.path, trusted=trusted)
    with temporary_folder() as scratch:
        overrides = [*([f"data.eval={data}"] if data else []), *(assignments or ())]
        plan = plan_evaluation(saved, profile, overrides, scratch, note)
        manifests = [Path(source.path) for source in plan.stage.data.sources("eval")]
        if predictions and absolute(predictions) in manifests:
            problem = "the predictions would overwrite the evaluation data"
            raise LowresError(problem, where=shown(absolute(predictions)), fix="give --predictions another file")
        supervise(plan, say)
        events, answers = list(metrics_log.events(plan.run.metrics, "eval")), plan.run.predictions(0)
        if not events:
            raise _unsaved("the metrics", scratch)
        metrics = events[-1]["metrics"]
        if as_json:
            print(json.dumps(metrics), flush=True)
        else:
            rows = [[name, "not finite" if value is None else f"{value:.4f}"] for name, value in metrics.items()]
            print_table(["metric", "value"], rows)
        if any(metrics_log.events(plan.run.metrics, "predictions_failed")):
            raise _unsaved("the predictions", scratch)
        target = absolute(predictions) if predictions else predictions_file(saved, manifests[0], answers)
        _copy_if_exists(answers, target)
        _copy_if_exists(plan.run.skipped, target.with_suffix(".skipped.jsonl"))


def _unsaved(what: str, scratch: Path) -> LowresError:
    fix = "point TMPDIR at a writable folder with free space"
    return LowresError(f"{what} could not be saved", where=str(scratch.parent), fix=fix, exit_code=ExitCode.RUN_FAILED)


def _copy_if_exists(source: Path, target: Path) -> None:
    if not source.exists():
        return
    with write_errors(target, "pass --predictions FILE"):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    say(f"saved {shown(target)}")
