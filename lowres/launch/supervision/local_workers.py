"""Start this node's workers, report their state, and make sure that none is left running."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Protocol

import psutil
from pydantic import Field

from lowres.config.schema import Schema
from lowres.files.atomic import temporary_folder
from lowres.launch.configs import Launch
from lowres.run.rank_status import (
    FOLDER_VARIABLE,
    LAUNCHER_VARIABLE,
    PAUSE_VARIABLE,
    RankStatus,
    StatusReceiver,
    stop_signals,
)

POLL_SECONDS = 0.1
_LOG_BYTES = 10_000


class NodeReport(Schema):
    statuses: list[RankStatus] = Field(default=[])
    alive: list[int] = Field(default=[])  # the ranks that are running
    blocked: list[int] = Field(default=[])  # the ranks that are suspended, or blocked on disk I/O
    exited: bool = False  # whether accelerate has exited
    stop_signals: list[int] = Field(default=[])  # the signals that this node's launcher has received
    log: str = ""  # the end of what accelerate and torchrun printed, once they have exited


class Node(Protocol):
    def report(self) -> NodeReport: ...

    def ask_for_stack(self, rank: int) -> None:
        """Make the rank print its stack trace, if it is on this node."""


@contextmanager
def start_local_workers(launch: Launch, pause_after: int) -> Iterator[Node]:
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        log = stack.enter_context((folder / "launcher.log").open("w+b"))
        statuses = stack.enter_context(closing(StatusReceiver(folder)))
        variables = {
            FOLDER_VARIABLE: str(folder),
            LAUNCHER_VARIABLE: str(os.getpid()),
            PAUSE_VARIABLE: str(pause_after),
        }
        # A scheduler signals torchrun too, which would give the workers only 30 s to save.
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600"} | os.environ | launch.environment | variables
        # Workers print only progress, so it goes to stderr. A new session keeps Ctrl-C from reaching them.
        process = subprocess.Popen(
            launch.command, env=environment, stdout=sys.stderr, stderr=log, start_new_session=True
        )
        node = _LocalNode(process, statuses, log)
        for number in (*stop_signals(), signal.SIGUSR1):
            stack.callback(signal.signal, number, signal.signal(number, node.on_signal))
        stack.callback(node.kill)
        yield node


class _LocalNode:
    def __init__(self, process: "subprocess.Popen[bytes]", statuses: StatusReceiver, log: IO[bytes]) -> None:
        self._process = process
        self._statuses = statuses
        self._log = log
        self._workers: dict[int, psutil.Process] = {}  # by rank; a Process is safe against pid reuse
        self._signals_to_forward: list[int] = []
        self._stop_signals: list[int] = []
        self._announced = False

    def report(self) -> NodeReport:
        exited, seen = self._process.poll() is not None, self._statuses.latest()
        for status in seen:
            with suppress(psutil.NoSuchProcess):
                self._workers.setdefault(status.rank, psutil.Process(status.pid))
        while self._signals_to_forward:
            self._send(self._signals_to_forward.pop(), list(self._workers))
        if self._stop_signals and not self._announced:
            self._announced = True
            print("stopping, with a checkpoint once this step ends; a second signal stops at once", file=sys.stderr)
        states = {rank: _state(process) for rank, process in self._workers.items()}
        return NodeReport(
            # Read the statuses again: a worker may have written its last one and exited meanwhile.
            statuses=[it for it in self._statuses.latest() if it.rank in {status.rank for status in seen}],
            alive=[rank for rank, state in states.items() if state],
            blocked=[
                rank for rank, state in states.items() if state in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
            ],
            exited=exited,
            stop_signals=list(self._stop_signals),
            log=self._log_tail() if exited else "",
        )

    def ask_for_stack(self, rank: int) -> None:
        self._send(signal.SIGUSR2, [rank])

    def kill(self) -> None:
        processes = list(self._workers.values())
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes += psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        # Their memory must be free before new workers start.
        deadline = time.monotonic() + 60
        while any(map(_state, processes)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def on_signal(self, number: int, _: object) -> None:
        self._signals_to_forward.append(number)
        # A closing terminal may send SIGHUP twice, or after Ctrl-C. That is no request to stop without saving.
        if number != signal.SIGUSR1 and not (number == signal.SIGHUP and self._stop_signals):
            self._stop_signals.append(number)

    def _send(self, number: int, ranks: list[int]) -> None:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess, KeyError):
                self._workers[rank].send_signal(number)

    def _log_tail(self) -> str:
        descriptor = self._log.fileno()
        start = max(0, os.fstat(descriptor).st_size - _LOG_BYTES)
        return os.pread(descriptor, _LOG_BYTES, start).decode(errors="replace")


def _state(process: psutil.Process) -> str | None:
    """Return the process's status, or None if it has ended."""
    with suppress(psutil.NoSuchProcess):
        if process.is_running() and (state := process.status()) != psutil.STATUS_ZOMBIE:
            return str(state)
    return None
