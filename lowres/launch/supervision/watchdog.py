"""Watch the workers of all nodes until they finish, or until one fails or hangs."""

import math
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from lowres.errors import ExitCode, LowresError
from lowres.launch.configs import Launch, prepare_launch
from lowres.launch.supervision.local_workers import POLL_SECONDS, Node, NodeReport, start_local_workers
from lowres.plan.plan import Plan
from lowres.run.rank_status import OomReport, RankStatus

# A dying rank's peers see its sockets close before the process table shows it dead.
_SETTLE_SECONDS = 0.5
# This is below NCCL's ten-minute timeout, after which the waiting ranks would fail and be blamed.
_STALL_SECONDS = 540


def stall_seconds(default: float = _STALL_SECONDS) -> float:
    text = os.environ.get("LOWRES_STALL_SECONDS") or str(default)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise LowresError(f"LOWRES_STALL_SECONDS cannot be `{text}`", fix="give a number of seconds, such as 3600")


def run_workers(
    launch: Launch, *, pause_after: int = 0, others: Sequence[Node] = (), time_limit: float = math.inf
) -> OomReport | None:
    """Run the workers, and return their OOM report, if any. Raises TimeoutError after `time_limit` seconds."""
    with start_local_workers(launch, pause_after) as local:
        _watch([local, *others], time_limit)
        last = _combined_report([local, *others])
    return interpret_exit(last.statuses, _dead_without_error(last), last.stop_signals, last.log)


def run_on_this_node(plan: Plan, pause_after: int) -> OomReport | None:
    launch = prepare_launch(plan, plan.run.path)
    launch.write()
    return run_workers(launch, pause_after=pause_after)


def _combined_report(nodes: Sequence[Node]) -> NodeReport:
    reports = [node.report() for node in nodes]
    # If torchrun failed to start workers on one node, the other nodes would wait for it.
    unstarted = next((report for report in reports if report.exited and not report.statuses), None)
    return NodeReport(
        statuses=[] if unstarted else [status for report in reports for status in report.statuses],
        alive=[] if unstarted else [rank for report in reports for rank in report.alive],
        blocked=[rank for report in reports for rank in report.blocked],
        exited=bool(unstarted) or all(report.exited for report in reports),
        # A scheduler signals every node, which must count as one signal.
        stop_signals=max((report.stop_signals for report in reports), key=len),
        log=unstarted.log if unstarted else "",
    )


def _dead_without_error(report: NodeReport) -> list[RankStatus]:
    return [status for status in report.statuses if status.rank not in report.alive and not status.ended]


def _watch(nodes: Sequence[Node], time_limit: float) -> None:
    timeout, stale_polls, last_seen, started = stall_seconds(), 0, None, time.monotonic()
    while True:
        report = _combined_report(nodes)
        statuses = report.statuses
        if report.exited and not report.alive:
            return
        if _dead_without_error(report) or any(status.state in ("stopped", "failed") for status in statuses):
            time.sleep(_SETTLE_SECONDS)
            return
        # Stop at once on a second signal, or on the first if no step has begun, since there is nothing to save.
        if len(report.stop_signals) > any(status.state != "starting" for status in statuses):
            return
        if time.monotonic() - started > time_limit:
            raise TimeoutError(f"it has not ended after {time_limit:g} s")
        # Count polls, not clock time, because the clock also runs while the machine sleeps.
        stale_polls, last_seen = (stale_polls + 1 if statuses == last_seen else 0), statuses
        if stale_polls * POLL_SECONDS > timeout and any(status.state == "working" for status in statuses):
            _raise_stalled(nodes, report, timeout)
        time.sleep(POLL_SECONDS)


def _raise_stalled(nodes: Sequence[Node], report: NodeReport, timeout: float) -> None:
    # Blame a suspended or blocked rank first: it may have as many heartbeats as the ranks that wait for it.
    working = [status for status in report.statuses if status.state == "working"]
    stuck = min(working, key=lambda status: (status.rank not in report.blocked, status.beats, status.time))
    for node in nodes:
        node.ask_for_stack(stuck.rank)
    time.sleep(_SETTLE_SECONDS)
    raise LowresError(
        f"rank {stuck.rank} is stuck in step {stuck.step}: no rank has moved for {timeout:g} s",
        fix="the same command resumes; if one micro-batch really takes that long, raise LOWRES_STALL_SECONDS",
        exit_code=ExitCode.RUN_FAILED,
    )


_LOG_LINES = 20


def interpret_exit(
    statuses: list[RankStatus], killed: list[RankStatus], stop_signals: list[int], log: str
) -> OomReport | None:
    """Return None on success, or the OOM report; otherwise raise. `log` is accelerate's and torchrun's output."""
    failed = sorted((status for status in statuses if status.state == "failed"), key=lambda status: status.time)
    stopped = [status.exit_code - 128 for status in statuses if status.state == "stopped"]
    if killed and not stop_signals:
        when = f" in step {killed[0].step}" if killed[0].step else ""
        raise LowresError(
            f"rank {killed[0].rank} was killed{when}, and left no error. "
            "That is usually the kernel or a scheduler (exit code -9), when the host runs out of memory",
            fix="the same command resumes; if it happens again, ask for more memory, or use fewer ranks or no offload",
            exit_code=ExitCode.RUN_FAILED,
        )
    if failed and not (stop_signals and (stopped or failed[0].oom)):
        if failed[0].oom:
            return failed[0].oom
        where = f"rank {failed[0].rank}" if len(statuses) > 1 else None
        raise LowresError(failed[0].message, where=where, exit_code=ExitCode.RUN_FAILED)
    if numbers := stop_signals or stopped:
        raise LowresError(
            f"stopped by {signal.Signals(numbers[0]).name}",
            fix="the same command goes on from the last checkpoint",
            exit_code=128 + numbers[0],
        )
    if not statuses:
        log_tail = "\n".join(log.strip().splitlines()[-_LOG_LINES:])
        raise LowresError(f"the workers did not start:\n{log_tail}", exit_code=ExitCode.RUN_FAILED)
    return None


def error_line(report: str) -> str:
    """Return the traceback's line that names the error. It may not be the last, since CUDA and NCCL append advice."""
    lines = report.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line and not line.startswith(" ")), report.strip())
