"""Handle a worker's signals, and report its status to the launcher. Imports no torch, so that it can start first."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from lowres.files.streams import never_failing
from lowres.run.rank_status import (
    FOLDER_VARIABLE,
    LAUNCHER_VARIABLE,
    PAUSE_VARIABLE,
    RankStatus,
    StatusSender,
    stop_signals,
)


class Stopped(BaseException):
    """A signal asked the worker to stop. Like KeyboardInterrupt, it is not caught by a library's `except Exception`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Control:
    def __init__(self) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        self._folder = Path(folder) if folder else None
        self._status = RankStatus(rank=int(os.environ.get("RANK", 0)), pid=os.getpid(), time=time.time())
        self._sender: StatusSender | None = None
        self._deferring = False
        self.stop_signal = 0
        self.save_requested = False
        self.pause_after = int(os.environ.get(PAUSE_VARIABLE, 0))

    @property
    def supervised(self) -> bool:
        return self._folder is not None

    def install_handlers(self) -> None:
        sys.stdout, sys.stderr = never_failing(sys.stdout), never_failing(sys.stderr)
        for number in (*stop_signals(), signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        if self._folder:
            # The launcher captures accelerate's stderr to hide torchrun's tracebacks, so use stdout instead.
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
            faulthandler.register(signal.SIGUSR2)
            threading.Thread(target=_exit_with_launcher, args=[int(os.environ[LAUNCHER_VARIABLE])], daemon=True).start()
            self._sender = StatusSender(self._folder, self._status.rank)
            self.update_status()

    def update_status(self, **changes: Any) -> None:
        self._status = self._status.changed(time=time.time(), **changes)
        if self._sender:
            self._sender.send(self._status)

    def heartbeat(self, *, shared: bool = True, **changes: Any) -> None:
        """Report progress. All ranks send the same `shared` heartbeats, so a stuck rank is the one with the fewest."""
        self.update_status(beats=self._status.beats + shared, **changes)

    @contextmanager
    def deferring_stops(self, deferring: bool = True) -> Iterator[None]:
        """Inside the block, only record a stop signal, so that the loop can finish its step and save."""
        before, self._deferring = self._deferring, deferring
        try:
            yield
        finally:
            self._deferring = before

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self.save_requested = True
        elif self._deferring:
            self.stop_signal = number
        elif not self._status.ended:
            raise Stopped(number)


def _exit_with_launcher(launcher_pid: int) -> None:
    """Exit when the launcher dies, because a launcher that gets SIGKILL cannot stop its workers."""
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(launcher_pid)
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
