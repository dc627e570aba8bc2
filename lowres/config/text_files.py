"""Users' text files, in the encodings and line endings that editors save."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from lowres.config.locations import shown
from lowres.errors import LowresError

# UTF-32's mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_SAVE_AS_UTF8 = "save it as plain text in UTF-8"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        with path.open(encoding=_encoding(start), errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if _UNDECODED.search(line):
                    raise LowresError("this line is not UTF-8 text", where=f"{shown(path)}:{number}", fix=_SAVE_AS_UTF8)
                # Files joined with `cat` carry a mark at the start of each part.
                yield number, line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise LowresError(f"cannot decode it: {error}", where=shown(path), fix=_SAVE_AS_UTF8) from error
    except OSError as error:
        raise LowresError(f"cannot read it: {error.strerror}", where=shown(path), fix="check the path") from error


def _encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # YAML and JSON begin with ASCII, so zero bytes give away UTF-16 that has no mark.
    return {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(
        (start[:1] == b"\0", start[1:2] == b"\0"), "utf-8"
    )
