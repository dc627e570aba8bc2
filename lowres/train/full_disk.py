"""Wait for room on a full disk, when giving up a save would lose training steps."""

import errno
import os
import time
from collections.abc import Callable
from itertools import count

from lowres.train.job import Job

# EFBIG is a limit on a file's size, which can be raised too.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_PAUSE_SECONDS = 30


def save_when_room(job: Job, step: int, what: str, save: Callable[[], str | None]) -> str | None:
    """Call `save`, which returns why it failed, until it works or fails for a reason other than a full disk.

    Return that reason, if any. Every rank must call this, and only rank 0 gets the reason.
    """
    for attempt in count():
        problem = save()
        # safetensors gives the error's text, and not its number.
        if not job.engine.all_reduce_sum(any(os.strerror(number) in (problem or "") for number in _NO_ROOM)):
            break
        if not attempt:
            message = (
                f"warning: no room on the disk for {what} ({problem}). Waiting for room: free some space, and it is "
                "saved. If this is killed first, the steps since the last checkpoint are lost"
            )
            job.reporter.event("disk_full", step, message, reason=problem)
        for _ in range(min(2**attempt, _LONGEST_PAUSE_SECONDS)):
            job.control.heartbeat()
            time.sleep(1)
    return problem
