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

# One process feeds all the workers, and cannot keep more than this many busy.
_MAX_PROCESSES = 16
# Probing mostly waits for the disk.
_THREADS = 8
_worker_shared: Any = None


class Pool:
    def __init__(self, shared: Any, *, processes: bool) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(cores, _MAX_PROCESSES) if processes else _THREADS
        self._executor: Executor
        if processes:
            # Spawn, because forking is unsafe if the parent has loaded torch or started threads.
            context = multiprocessing.get_context("spawn")
            self._executor = ProcessPoolExecutor(self._size, context, _init_worker, (shared,))
        else:
            self._executor = ThreadPoolExecutor(self._size)
        self._call: Callable[..., Any] = _call_in_process if processes else partial(_call_in_thread, shared)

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
        """Yield `function(shared, *each)` for each tuple, in order. Only a few calls run ahead of the consumer."""
        started: deque[Future[Any]] = deque()
        for each in arguments:
            started.append(self._executor.submit(self._call, function, each))
            if len(started) > self._size:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def _init_worker(shared: Any) -> None:
    global _worker_shared
    _worker_shared = shared
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.set_threshold(100_000)  # rows are many small tuples, and hold no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call_in_thread(shared: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(shared, *arguments)


def _call_in_process(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(_worker_shared, *arguments)
