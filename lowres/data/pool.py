"""Run one object's methods on every core, or in threads where starting processes would cost more than it saves."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any, Self

from lowres.errors import ExitCode, LowresError

# One process feeds them all, and can keep no more busy.
_MOST_PROCESSES = 16
# Probing mostly waits for the disk.
_THREADS = 8
_own: Any = None


class Pool:
    def __init__(self, shared: Any, *, processes: bool) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(cores, _MOST_PROCESSES) if processes else _THREADS
        self._executor: Executor
        if processes:
            # Not forked: the parent may hold torch, and threads.
            self._executor = ProcessPoolExecutor(self._size, multiprocessing.get_context("spawn"), _adopt, (shared,))
        else:
            self._executor = ThreadPoolExecutor(self._size)
        self._call: Callable[..., Any] = _on_own if processes else partial(_on, shared)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._executor.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            raise LowresError(
                "a process that was checking the data has died",
                fix="check that the host has memory to spare, and run the command again",
                exit_code=ExitCode.RUN_FAILED,
            ) from error

    def map(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """`function(shared, *each)`, in order, and only a little ahead of what has been asked for."""
        started: deque[Future[Any]] = deque()
        for each in arguments:
            started.append(self._executor.submit(self._call, function, each))
            if len(started) > self._size:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _adopt(shared: Any) -> None:
    global _own
    _own = shared
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(100_000)  # rows are many small tuples, and hold no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent sees to Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _on(shared: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(shared, *arguments)


def _on_own(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(_own, *arguments)
