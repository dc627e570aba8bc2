"""Start the workers, watch them, and see that none is left."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lowres.config.rank_status import (
    FOLDER_VARIABLE,
    LAUNCHER_VARIABLE,
    PAUSE_VARIABLE,
    RankStatus,
    Shortage,
    read_statuses,
)
from lowres.errors import ExitCode, LowresError
from lowres.launch import post_mortem
from lowres.launch.configs import Launch

_POLL_SECONDS = 0.1
# A dying rank's peers see its sockets close before the process table shows it dead.
_SETTLE_SECONDS = 0.5
# Under NCCL's ten minutes, after which the ranks that wait would fail, and be blamed.
_STALL_SECONDS = 540


def stall_seconds() -> float:
    text = os.environ.get("LOWRES_STALL_SECONDS") or str(_STALL_SECONDS)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise LowresError(f"LOWRES_STALL_SECONDS cannot be `{text}`", fix="give a number of seconds, such as 3600")


def run_workers(launch: Launch, *, pause_after: int = 0) -> Shortage | None:
    """None if they got to the end, or to the pause."""
    with tempfile.TemporaryDirectory(prefix="lowres-") as name, (Path(name) / "launcher.log").open("w+") as log:
        ties = {FOLDER_VARIABLE: name, LAUNCHER_VARIABLE: str(os.getpid()), PAUSE_VARIABLE: str(pause_after)}
        # A scheduler signals torchrun too, which would give the workers only 30 s to save.
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600"} | os.environ | launch.environment | ties
        # All that the workers print is progress, not a result. In a session of their own, Ctrl-C does not reach them.
        process = subprocess.Popen(
            launch.command, env=environment, stdout=sys.stderr, stderr=log, start_new_session=True
        )
        workers = _Workers(process, Path(name))
        with workers.taking_signals():
            try:
                workers.watch()
                statuses, silent = workers.statuses(), workers.silently_dead()
            finally:
                workers.kill()
        log.seek(0)
        return post_mortem.verdict(statuses, silent, workers.stop_signals, log.read())


class _Workers:
    def __init__(self, process: "subprocess.Popen[bytes]", folder: Path) -> None:
        self._process = process
        self._folder = folder
        self._processes: dict[int, psutil.Process] = {}  # which, unlike a pid, cannot come to mean another
        self._to_pass_on: list[int] = []
        self.stop_signals: list[int] = []

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def statuses(self) -> list[RankStatus]:
        statuses = read_statuses(self._folder)
        for status in statuses:
            with suppress(psutil.NoSuchProcess):
                self._processes.setdefault(status.pid, psutil.Process(status.pid))
        return statuses

    def silently_dead(self) -> list[RankStatus]:
        dead = {status.rank for status in self.statuses() if not self._alive(status)}
        # Read again: it may have had its say in between.
        return [status for status in self.statuses() if status.rank in dead and not status.ended]

    def watch(self) -> None:
        """Until all have ended, or one has gone wrong."""
        patience, looks, last_seen = stall_seconds(), 0, None
        while True:
            exited, statuses = self._process.poll() is not None, self.statuses()
            if exited and not any(map(self._alive, statuses)):
                return
            if self.silently_dead() or any(status.state in ("stopped", "failed") for status in statuses):
                time.sleep(_SETTLE_SECONDS)
                return
            working = [status for status in statuses if status.state == "working"]
            # With no step begun there is nothing to save; a second signal asks not to wait.
            if len(self.stop_signals) > any(status.state != "starting" for status in statuses):
                return
            while self._to_pass_on:
                self._send(self._to_pass_on.pop(), statuses)
            # Counted in looks, not by the clock, which also runs while the machine sleeps.
            looks, last_seen = (looks + 1 if statuses == last_seen else 0), statuses
            if working and looks * _POLL_SECONDS > patience:
                self._give_up_on(min(working, key=self._liveliness), patience)
            time.sleep(_POLL_SECONDS)

    def kill(self) -> None:
        family = list(self._processes.values())
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family += psutil.Process(self._process.pid).children(recursive=True)
            self._process.kill()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        # Their memory must be free before new workers start.
        deadline = time.monotonic() + 60
        while any(map(_running, family)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def _on_signal(self, number: int, _: object) -> None:
        self._to_pass_on.append(number)
        if number != signal.SIGUSR1:
            self.stop_signals.append(number)
            if len(self.stop_signals) == 1:
                os.write(2, b"stopping, with a checkpoint once this step ends; a second signal stops at once\n")

    def _alive(self, status: RankStatus) -> bool:
        return status.pid in self._processes and _running(self._processes[status.pid])

    def _liveliness(self, status: RankStatus) -> tuple[bool, int, float]:
        """A rank that is suspended, or waits for a disk, may have got as far as those that wait for it."""
        held = False
        with suppress(psutil.NoSuchProcess, KeyError):
            held = self._processes[status.pid].status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
        return not held, status.beats, status.time

    def _send(self, number: int, statuses: list[RankStatus]) -> None:
        for status in filter(self._alive, statuses):
            with suppress(psutil.NoSuchProcess):
                self._processes[status.pid].send_signal(number)

    def _give_up_on(self, status: RankStatus, patience: float) -> None:
        self._send(signal.SIGUSR2, [status])  # it prints its stack
        time.sleep(_SETTLE_SECONDS)
        raise LowresError(
            f"rank {status.rank} is stuck in step {status.step}: no rank has moved for {patience:g} s",
            fix="the same command resumes; if one micro-batch really takes that long, raise LOWRES_STALL_SECONDS",
            exit_code=ExitCode.RUN_FAILED,
        )


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
