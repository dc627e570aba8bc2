"""A worker's ties to the outside: signals, and the launcher that watches it. Imports no torch, so as to start first."""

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

from lowres.run.rank_status import FOLDER_VARIABLE, LAUNCHER_VARIABLE, PAUSE_VARIABLE, RankStatus


class Stopped(BaseException):
    """As with KeyboardInterrupt, no library's `except Exception` may swallow it."""

    def __init__(self, number: int) -> None:
        self.number = number


class Control:
    def __init__(self) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        self._folder = Path(folder) if folder else None
        self._status = RankStatus(rank=int(os.environ.get("RANK", 0)), pid=os.getpid(), time=time.time())
        self._deferring = False
        self.stop_signal = 0
        self.save_wanted = False
        self.pause_after = int(os.environ.get(PAUSE_VARIABLE, 0))

    @property
    def supervised(self) -> bool:
        return self._folder is not None

    def take_over_process(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        if self.supervised:
            # The launcher holds back accelerate's standard error, where torchrun's tracebacks go.
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
            faulthandler.register(signal.SIGUSR2)
            threading.Thread(target=_end_with, args=[int(os.environ[LAUNCHER_VARIABLE])], daemon=True).start()
            self.tell()

    def tell(self, **changes: Any) -> None:
        self._status = self._status.changed(time=time.time(), **changes)
        if self._folder:
            with suppress(OSError):  # a full disk must not end the run
                self._status.write(self._folder)

    def beat(self, *, shared: bool = True, **changes: Any) -> None:
        """A sign of life. Every rank passes the `shared` points, so the one with the fewest is holding up the rest."""
        self.tell(beats=self._status.beats + shared, **changes)

    @contextmanager
    def deferring_stops(self, deferring: bool = True) -> Iterator[None]:
        """While there is work to lose, a stop waits for the end of the step."""
        before, self._deferring = self._deferring, deferring
        try:
            yield
        finally:
            self._deferring = before

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self.save_wanted = True
        elif self._deferring:
            self.stop_signal = number
        elif not self._status.ended:
            raise Stopped(number)


def _end_with(launcher_pid: int) -> None:
    """A launcher that is killed outright cannot end its workers."""
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(launcher_pid)
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
