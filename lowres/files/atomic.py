"""Files in the cache, which appear whole or not at all, however many launches write them."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lowres.errors import LowresError


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise LowresError(
            f"cannot write the cache: {error.strerror or error}",
            where=str(path.parent),
            fix="point XDG_CACHE_HOME at a writable folder with free space",
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
