"""Start the workers and see them end."""

import os
import signal
import subprocess
import sys

from lowres.errors import ExitCode, LowresError
from lowres.launch.configs import Launch

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_workers(launch: Launch) -> None:
    received: list[int] = []
    # All that the workers and their libraries print is progress, not a result.
    process = subprocess.Popen(launch.command, env=os.environ | launch.environment, stdout=sys.stderr)

    def stop(number: int, _: object) -> None:
        received.append(number)
        process.terminate()

    previous = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    try:
        code = process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise LowresError(
            f"stopped by {signal.Signals(received[0]).name}",
            fix="run the same command again: finished stages are skipped, and an unfinished one starts over",
            exit_code=128 + received[0],
        )
    if code:
        raise LowresError("the workers failed; the first error above is the cause", exit_code=ExitCode.RUN_FAILED)
