"""Read JSON lines, or one JSON array of any size. Records stay as text, so that they can be parsed in parallel."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowres.data.fields import Fields, normalize_keys
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import MAX_ROW_CHARACTERS, blocks, numbered_lines, too_large

MAX_DEPTH = 32
_TOO_DEEP = f"its JSON nests more than {MAX_DEPTH} levels deep"
_SPACE = re.compile(r"\s*")
# Numbers are kept as written: the answer 1.50 is not the answer 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=normalize_keys)
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in numbered_lines(path) if (text := line.strip()))


def items(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the items of a JSON array, or consecutive JSON objects with any indentation, numbered from 1."""
    text, number = _Window(path), 0
    in_array = text.consume("[")
    while not (text.consume("]") if in_array else text.ended):
        number += 1
        if text.ended:
            raise _syntax_error(path, number, "the file ends inside the array")
        yield number, text.value(number)
        if not text.consume(",") and in_array and not (text.ended or text.next_is("]")):
            raise _syntax_error(path, number, "no comma follows this row")
    if not text.ended:
        raise _syntax_error(path, number, "more follows the end of the array")


def parse(text: str) -> Fields:
    try:
        fields = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRowError(f"not JSON ({error.msg}, at column {error.colno})") from None
    except RecursionError:
        raise BadRowError(_TOO_DEEP) from None
    if not isinstance(fields, dict):
        raise BadRowError("not a JSON object")
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_deeper(fields, MAX_DEPTH):
        raise BadRowError(_TOO_DEEP)
    return fields


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in children)


class _Window:
    """A sliding buffer over a file's text. It always holds enough for the next row."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = blocks(path, 2 * MAX_ROW_CHARACTERS)
        self._text, self._at = "", 0
        self._move_to(0)

    @property
    def ended(self) -> bool:
        return self._at == len(self._text)

    def next_is(self, mark: str) -> bool:
        return self._text.startswith(mark, self._at)

    def consume(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self._at):
            self._move_to(self._at + 1)
        return found

    def value(self, number: int) -> str:
        try:
            _, end = _SCANNER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            reach = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reach - self._at >= MAX_ROW_CHARACTERS:
                raise too_large(self._path, number) from None
            near = self._text[error.pos : error.pos + 40]
            raise _syntax_error(self._path, number, f"{error.msg.removesuffix(' at')}, at {near!r}") from None
        except RecursionError:
            raise _syntax_error(self._path, number, _TOO_DEEP) from None
        if end - self._at > MAX_ROW_CHARACTERS:
            raise too_large(self._path, number)
        value = self._text[self._at : end]
        self._move_to(end)
        return value

    def _move_to(self, at: int) -> None:
        while True:
            self._at = _SPACE.match(self._text, at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > MAX_ROW_CHARACTERS or not (block := next(self._blocks, "")):
                return
            self._text, at = self._text[self._at :] + block, 0


def _syntax_error(path: Path, number: int, reason: str) -> LowresError:
    return LowresError(
        f"not JSON, in item {number:,}: {reason}",
        where=shown(path),
        fix="fix that item, or copy the file again if it was cut short; the rest of the file cannot be read",
    )
