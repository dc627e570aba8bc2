"""`lowres eval`"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import Assignments, Run, Trusted
from lowres.cli.output import note, print_table, say
from lowres.errors import LowresError
from lowres.files.atomic import write_errors
from lowres.files.locations import absolute, shown
from lowres.launch.evaluation import plan_evaluation
from lowres.launch.supervision.supervisor import supervise
from lowres.run import metrics_log
from lowres.run.exports import require_trust
from lowres.run.folder import RunFolder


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
    folder = RunFolder.of_finished(absolute(run)).require_finished()
    record = folder.read_record()
    require_trust(record, folder.path, trusted=trusted)
    with tempfile.TemporaryDirectory(prefix="lowres-") as scratch:
        overrides = [*([f"data.eval={data}"] if data else []), *(assignments or ())]
        plan = plan_evaluation(folder, record, profile, overrides, Path(scratch), note)
        name = Path(plan.stage.data.sources("eval")[0].path).name.partition(".")[0].replace("*", "")
        saved = absolute(predictions or folder.predictions(0).with_name(f"{name}.jsonl"))
        if any(saved == Path(source.path) for source in plan.stage.data.sources("eval")):
            problem = "the predictions would overwrite the evaluation data"
            raise LowresError(problem, where=shown(saved), fix="give --predictions another file")
        supervise(plan, say)
        metrics = metrics_log.events(plan.run.metrics, "eval")[-1]["metrics"]
        if as_json:
            print(json.dumps(metrics), flush=True)
        else:
            rows = [[name, "not finite" if value is None else f"{value:.4f}"] for name, value in metrics.items()]
            print_table(["metric", "value"], rows)
        _copy_if_exists(plan.run.predictions(0), saved)
        _copy_if_exists(plan.run.skipped, saved.with_suffix(".skipped.jsonl"))


def _copy_if_exists(source: Path, target: Path) -> None:
    if not source.exists():
        return
    with write_errors(target, "pass --predictions FILE"):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    say(f"saved {shown(target)}")
