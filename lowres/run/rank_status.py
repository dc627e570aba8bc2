"""The status that each worker reports to its launcher.

It goes through a named pipe in a temporary folder, which takes no disk space and outlasts the folder's removal.
"""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path
from typing import Literal

from lowres.config.schema import Schema
from lowres.errors import counted

FOLDER_VARIABLE = "LOWRES_STATUS_FOLDER"
LAUNCHER_VARIABLE = "LOWRES_LAUNCHER_PID"
PAUSE_VARIABLE = "LOWRES_PAUSE_AFTER"


class OomReport(Schema):
    """A micro-batch ran out of memory, and its worker could not recover by itself."""

    step: int  # 0 in the probe
    training: bool
    answering: bool = False  # it was generating answers for evaluation
    examples: int
    rows: list[str]
    # Lower limits, under which this micro-batch would be split.
    micro_batch_size: int
    room_bytes: int | None
    cause: str = ""  # the error, if it came from cuBLAS, cuDNN or the driver, and not from torch's allocator

    @property
    def summary(self) -> str:
        return f"out of memory on {counted(self.examples, 'example')}" + f" ({self.cause})" * bool(self.cause)


class RankStatus(Schema):
    rank: int
    pid: int
    time: float
    # Progress is regular only in "working", so only then can the launcher detect a hang.
    state: Literal["starting", "working", "finishing", "done", "stopped", "failed"] = "starting"
    beats: int = 0  # heartbeats, counted only at points that every rank passes
    step: int = 0
    message: str = ""
    exit_code: int = 0
    oom: OomReport | None = None

    @property
    def ended(self) -> bool:
        return self.state in ("done", "stopped", "failed")


class StatusSender:
    """A worker's end of its pipe. Opening it waits until the launcher has opened the other end."""

    def __init__(self, folder: Path, rank: int) -> None:
        os.mkfifo(path := folder / f"{rank}.pipe")
        self._pipe = os.open(path, os.O_WRONLY)

    def send(self, status: RankStatus) -> None:
        """Send the status. If the launcher is suspended and the pipe is full, only the last status waits for it."""
        line = b"\n" + status.model_dump_json().encode() + b"\n"  # a signal may have cut the line before it short
        os.set_blocking(self._pipe, status.ended or len(line) > select.PIPE_BUF)
        with suppress(OSError):
            while line:
                line = line[os.write(self._pipe, line) :]


class StatusReceiver:
    """The launcher's end of all its workers' pipes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pipes: dict[Path, int] = {}
        self._unfinished: dict[int, bytes] = {}  # the start of each pipe's next line
        self._statuses: dict[int, RankStatus] = {}

    def latest(self) -> list[RankStatus]:
        for path in set(self._folder.glob("*.pipe")) - self._pipes.keys():
            self._pipes[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        for pipe in self._pipes.values():
            with suppress(BlockingIOError):
                while received := os.read(pipe, 2**20):
                    *lines, self._unfinished[pipe] = (self._unfinished.get(pipe, b"") + received).split(b"\n")
                    for line in filter(None, lines):
                        with suppress(ValueError):
                            status = RankStatus.model_validate_json(line)
                            self._statuses[status.rank] = status
        return [self._statuses[rank] for rank in sorted(self._statuses)]

    def close(self) -> None:
        for pipe in self._pipes.values():
            os.close(pipe)


def stop_signals() -> list[int]:
    """Return the signals that stop a run with a checkpoint. Under `nohup`, SIGHUP stays ignored."""
    hang_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hang_up]
