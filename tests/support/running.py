"""A launcher in the background, to be disturbed."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lowres.launch.configs import prepare_launch
from tests.support.forked import forking

# The real supervisor, spared the seconds that planning takes.
SUPERVISE = """
import pathlib, sys
from lowres.run.folder import read_stored
from lowres.errors import LowresError
from lowres.launch.supervision.supervisor import supervise
from lowres.plan.plan import Plan
try:
    supervise(read_stored(Plan, pathlib.Path(sys.argv[1])), lambda text: print(text, file=sys.stderr))
except LowresError as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(int(error.exit_code))
"""


def stop_ignoring_signals():
    """`nohup` ignores SIGHUP and a shell's `&` ignores SIGINT. Children inherit that, but not a handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


class Running:
    def __init__(self, folder, arguments, through=None, **variables):
        """The `arguments` are Python's. Its output may go `through` a "pipe" or a "terminal", or into a named file."""
        self._temporary = Path(tempfile.mkdtemp(dir=folder))  # where the workers' pipes will be
        self._log = self._temporary / "output.log"
        environment = os.environ | forking() | {"TMPDIR": str(self._temporary)} | variables
        self.reader = None
        with self._log.open("w") as log:
            if through in ("pipe", "terminal"):
                reading, writing = os.pipe() if through == "pipe" else os.openpty()
                self.reader = subprocess.Popen(["cat"], stdin=reading, stdout=log, stderr=subprocess.DEVNULL)
                os.close(reading)
            else:
                writing = os.open(through, os.O_WRONLY) if through else os.dup(log.fileno())
        self.launcher = subprocess.Popen([sys.executable, *arguments], stderr=writing, env=environment)
        os.close(writing)

    def cut_output(self):
        """Close the other end of the pipe or the terminal."""
        if self.reader:
            self.reader.kill()
            self.reader.wait()

    @classmethod
    def of_plan(cls, plan, **variables):
        prepare_launch(plan, plan.run.path).write()
        return cls(plan.run.path.parent.parent, ["-c", SUPERVISE, plan.run.path / "plan.json"], **variables)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in self.family() if self.launcher.poll() is None else ():
                process.kill()
        self.launcher.kill()
        self.launcher.wait()
        self.cut_output()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def family(self):
        return psutil.Process(self.launcher.pid).children(recursive=True)

    def worker(self, rank):
        """It is the descendant that holds that rank's pipe to the launcher."""
        for process in self.family():
            for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
                with suppress(OSError):
                    if descriptor.readlink().name == f"{rank}.pipe":
                        return process
        raise LookupError(f"rank {rank} is not running:\n{self.output}")

    def until(self, condition, pause=0.01):
        deadline = time.monotonic() + 200
        while True:
            ended = self.launcher.poll() is not None
            if condition():
                return
            assert not ended, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(pause)

    def until_training(self):
        self.until(lambda: "examples/s" in self.output)

    def ends_with(self, code):
        assert self.launcher.wait(300) == code, self.output
        return self.output


@contextmanager
def full_disk(processes):
    """The kernel lets these processes add nothing to any file. A real disk to fill needs the right to mount one."""

    def limit(size):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit(0)
    try:
        yield
    finally:
        limit(resource.RLIM_INFINITY)


def are_gone(processes):
    """An orphan stays a zombie where nothing reaps it, as in a container."""

    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not any(map(running, processes))
