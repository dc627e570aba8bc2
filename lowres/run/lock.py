"""Allow one launch at a time in a run folder. The kernel drops a lock when its holder dies, so none goes stale."""

import fcntl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Literal

from lowres.errors import LowresError
from lowres.files.atomic import write_errors
from lowres.files.locations import shown
from lowres.run.folder import RunFolder


@contextmanager
def locked(run: RunFolder, holder: Literal["launcher", "workers"], timeout: float = 0) -> Iterator[None]:
    """Lock the run folder. Workers have a separate lock, since a pasted command can start them with no launcher."""
    with write_errors(run.path, "choose a writable folder"):
        run.path.mkdir(parents=True, exist_ok=True)
        file = (run.path / f".{holder}.lock").open("a")
    with file:
        deadline = time.monotonic() + timeout
        while not _try_lock(file, run):
            if time.monotonic() >= deadline:
                raise LowresError(
                    "another launch is using this folder",
                    where=shown(run.path),
                    fix="wait for it, stop it, or choose another `output_dir`",
                )
            time.sleep(0.1)
        yield


def _try_lock(file: IO[str], run: RunFolder) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some cluster file systems are mounted without locks
        print(f"note: {shown(run.path)} cannot be locked, so a second launch there is not detected", file=sys.stderr)
    return True
