"""Make printing safe for a long run, whose terminal may close, whose pipe may die and whose log's disk may fill."""

import io
import os
import threading
from contextlib import suppress
from typing import Any, TextIO

# A write that takes longer than this is not waited for, as when an ssh connection has frozen.
_TIMEOUT_SECONDS = 2
_GAP = b"\nnote: some output could not be written here\n"


def never_failing(stream: TextIO) -> TextIO:
    """Return a stream to the same file, which drops what it cannot write instead of raising or blocking."""
    with suppress(OSError):
        stream.flush()
    raw = _DroppingWriter(stream.fileno())
    return io.TextIOWrapper(raw, stream.encoding, errors="backslashreplace", line_buffering=True)


class _DroppingWriter(io.FileIO):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._writing = threading.Lock()
        self._blocked = self._dropped = False

    def write(self, data: Any) -> int:
        if self._writing.acquire(timeout=0 if self._blocked else _TIMEOUT_SECONDS):
            thread = threading.Thread(target=self._write_all, args=[bytes(data)], daemon=True)
            try:
                thread.start()
                thread.join(_TIMEOUT_SECONDS)
            except RuntimeError:  # Python is exiting, and starts no more threads
                thread.run()
            self._blocked = thread.is_alive()
        else:
            self._blocked = self._dropped = True
        return len(data)

    def _write_all(self, data: bytes) -> None:
        data, self._dropped = _GAP * self._dropped + data, False
        try:
            while data:
                data = data[os.write(self.fileno(), data) :]
        except OSError:
            self._dropped = True
        finally:
            self._blocked = False
            self._writing.release()
