"""Why the workers ended. When one rank fails the others fail after it, so only the first cause is told."""

import signal

from lowres.config.rank_status import RankStatus, Shortage
from lowres.errors import ExitCode, LowresError

_LOG_LINES = 20


def verdict(statuses: list[RankStatus], silent: list[RankStatus], stop_signals: list[int], log: str) -> Shortage | None:
    """`log` is what accelerate and torchrun printed. Raises unless all went well, or memory ran out."""
    failed = sorted((status for status in statuses if status.state == "failed"), key=lambda status: status.time)
    stopped = [status.exit_code - 128 for status in statuses if status.state == "stopped"]
    if silent and not stop_signals:
        when = f" in step {silent[0].step}" if silent[0].step else ""
        raise LowresError(
            f"rank {silent[0].rank} was killed{when}, and left no error. "
            "That is usually the kernel or a scheduler (exit code -9), when the host runs out of memory",
            fix="the same command resumes; if it happens again, ask for more memory, or use fewer ranks or no offload",
            exit_code=ExitCode.RUN_FAILED,
        )
    if failed and not (stop_signals and (stopped or failed[0].shortage)):
        if failed[0].shortage:
            return failed[0].shortage
        where = f"rank {failed[0].rank}" if len(statuses) > 1 else None
        raise LowresError(failed[0].message, where=where, exit_code=ExitCode.RUN_FAILED)
    if numbers := stop_signals or stopped:
        raise LowresError(
            f"stopped by {signal.Signals(numbers[0]).name}",
            fix="the same command goes on from the last checkpoint",
            exit_code=128 + numbers[0],
        )
    if not statuses:
        last_words = "\n".join(log.strip().splitlines()[-_LOG_LINES:])
        raise LowresError(f"the workers did not start:\n{last_words}", exit_code=ExitCode.RUN_FAILED)
    return None


def error_line(report: str) -> str:
    """The line that names the error. It is not a traceback's last: CUDA and NCCL end theirs with general advice."""
    lines = report.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line and not line.startswith(" ")), report.strip())
