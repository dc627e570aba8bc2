"""Apply `data.bad_rows` to an audio file that becomes unreadable during a run."""

import json
from contextlib import suppress

from lowres.data.decoders import AudioError
from lowres.data.index import Example
from lowres.errors import ExitCode, LowresError, counted
from lowres.files.locations import shown
from lowres.run import metrics_log
from lowres.train.job import Job


class GoneBadError(LowresError):
    """A file has become unreadable, and the stage does not skip bad rows."""


def skip_or_stop(job: Job, example: Example, error: AudioError, step: int) -> None:
    """Raise for an unreadable example, or log it as skipped. Any rank may find one, so each appends to the list."""
    reason = f"{error.problem}: {error.where}"
    if job.plan.stage.data.bad_rows == "error":
        raise GoneBadError(
            f"{job.task.describe(example)} has gone bad since it was checked: {reason}",
            fix="restore the file or set `data.bad_rows: skip`, and the same command resumes",
            exit_code=ExitCode.RUN_FAILED,
        )
    print(f"step {step}: skipping {job.task.describe(example)}: {reason}", flush=True)
    line = {"file": example["file"], "row": example["row"], "reason": reason, "step": step}
    with (
        suppress(OSError),
        job.plan.run.skipped.open("a", encoding="utf-8") as file,
    ):  # a full disk must not end the run
        file.write(metrics_log.as_line(line))


def report_skipped(job: Job, step: int) -> None:
    job.engine.barrier()  # every rank has written its lines
    listing, rows = job.plan.run.skipped, set()
    for text in listing.read_bytes().splitlines() if listing.exists() else ():
        with suppress(ValueError):  # cut short by a kill
            line = json.loads(text)
            rows.add((line["file"], line["row"]))
    if rows:
        message = f"{counted(len(rows), 'row')} went bad in mid-run; {shown(listing)} lists where each was skipped"
        job.reporter.event("skipped", step, message, rows=len(rows))
