"""Read users' text files, gzipped or not, as editors save them; and write JSON lines."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from lowres.errors import LowresError
from lowres.files.locations import shown

# The longest line, and the longest row of data.
MAX_ROW_CHARACTERS = 1_000_000
_GZIP = b"\x1f\x8b"
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_SAVE_AS_UTF8 = "save it as plain text in UTF-8"
# Some readers end a line at the first three, and UTF-8 cannot hold the others.
_ESCAPED_IN_JSON = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


class EncodingError(LowresError):
    """A text file is not in the encoding that it was read with."""


def numbered_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    with _opened(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            _require_decoded(line, path, number, encoding)
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(path, number)
            # Files joined with `cat` have a byte order mark at the start of each part.
            yield number, line.removeprefix("\ufeff")


def blocks(path: Path, characters: int, encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text in blocks of a fixed size, for files that may be one long line."""
    with _opened(path, encoding) as file:
        line = 1
        for block in iter(partial(file.read, characters), ""):
            _require_decoded(block, path, line, encoding)
            yield block.removeprefix("\ufeff") if line == 1 else block
            line += block.count("\n")


def first_text(path: Path, encoding: str | None) -> str:
    """Return the start of a file's text, without the blank space before it."""
    return next((text for block in blocks(path, 2**16, encoding) if (text := block.lstrip())), "")


def begins_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    with suppress(OSError), path.open("rb") as file:  # an error is reported later, when it is read as text
        return file.read(8).startswith(magic)
    return False


def json_line(value: object) -> str:
    """Return a line of JSON whose text is readable in any script. Write it as UTF-8."""
    return _ESCAPED_IN_JSON.sub(lambda it: f"\\u{ord(it[0]):04x}", json.dumps(value, ensure_ascii=False)) + "\n"


def too_large(path: Path, row: int) -> LowresError:
    return LowresError(
        f"this row runs on for over {MAX_ROW_CHARACTERS:,} characters, which is the limit",
        where=f"{shown(path)}:{row}",
        fix="close its quotes and brackets, and keep audio in files, not in the row",
    )


@contextmanager
def _opened(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as raw:
            zipped = raw.read(len(_GZIP)) == _GZIP
        with gzip.open(path) if zipped else path.open("rb") as binary:
            codec = encoding or json.detect_encoding(binary.read(4))
            binary.seek(0)
            yield io.TextIOWrapper(binary, codec, errors="surrogateescape")
    except UnicodeError as error:
        problem = f"it is not text in {encoding or 'UTF-8, UTF-16 or UTF-32'}"
        raise EncodingError(problem, where=shown(path), fix=_SAVE_AS_UTF8) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LowresError(f"the gzip file is damaged: {error}", where=shown(path), fix="copy it again") from error
    except OSError as error:
        raise LowresError(f"cannot read it: {error.strerror}", where=shown(path), fix="check the path") from error


def _require_decoded(text: str, path: Path, first_line: int, encoding: str | None) -> None:
    if ("\0" in text or not text.isascii()) and (found := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        where = f"{shown(path)}:{line}"
        if "\0" in text:
            raise LowresError("this line holds a zero byte, so it is not text", where=where, fix=_SAVE_AS_UTF8)
        raise EncodingError(f"this line is not {encoding or 'UTF-8'} text", where=where, fix=_SAVE_AS_UTF8)
