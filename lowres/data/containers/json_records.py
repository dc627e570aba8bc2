"""Read JSON lines, or one JSON value of any size. Records stay as text, so that they can be parsed in parallel."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowres.data.fields import Fields, normalize_keys
from lowres.data.rows import BadRowError
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import MAX_ROW_CHARACTERS, blocks, first_text, numbered_lines, too_large

MAX_DEPTH = 32
_TOO_DEEP = f"its JSON nests more than {MAX_DEPTH} levels deep"
_ID_OR_EMPTY = re.compile(r'"id"\s*:|^\{\s*\}', re.IGNORECASE)
_SPACE = re.compile(r"\s*")
# Numbers are kept as written: the answer 1.50 is not the answer 1.5.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=normalize_keys)
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def records(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield JSON lines by their line numbers, or an array's items or indented objects, numbered from 1."""
    start = first_text(path, encoding)
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        return _items(_Window(path, encoding))
    return ((number, text) for number, line in numbered_lines(path, encoding) if (text := line.strip()))


def inside_object(path: Path, encoding: str | None, array: str | None, others: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the items of one object's `array`, and add its other keys to `others`; or else yield its values."""
    text = _Window(path, encoding)
    text.consume("{")
    for number in text.numbers_until("}"):
        key = text.key(number)
        if array is None:
            value = text.value(number)
            has_id = not value.startswith("{") or _ID_OR_EMPTY.search(value)
            yield number, value if has_id else f'{{"id": {json.dumps(key)}, {value[1:]}'
        elif key == array and text.consume("["):
            yield from ((at, text.value(at)) for at in text.numbers_until("]"))
        else:
            others.append(key)
            text.value(number)
    text.require_end("object")


def peek_members(path: Path, encoding: str | None) -> Iterator[tuple[str, Fields | None, bool]]:
    """Yield the first object's keys, each with the object that it or its array begins with, and if it is an array."""
    text = _Window(path, encoding)
    text.consume("{")
    with suppress(LowresError):  # reading the rows reports it
        for number in text.numbers_until("}"):
            key, in_array, first = text.key(number), text.consume("["), None
            values = (text.value(at) for at in (text.numbers_until("]") if in_array else [number]))
            with suppress(BadRowError):
                first = parse(next(values, ""))
            yield key, first, in_array
            for _ in values:
                pass


def _items(text: "_Window") -> Iterator[tuple[int, str]]:
    if text.consume("["):
        yield from ((number, text.value(number)) for number in text.numbers_until("]"))
        text.require_end("array")
    number = 0
    while not text.ended:
        yield (number := number + 1), text.value(number)
        text.consume(",")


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

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path = path
        self._blocks = blocks(path, 2 * MAX_ROW_CHARACTERS, encoding)
        self._text, self._at, self._count = "", 0, 0
        self._move_to(0)

    @property
    def ended(self) -> bool:
        return self._at == len(self._text)

    def numbers_until(self, closing: str) -> Iterator[int]:
        """Number the items of the array or object that has been opened. The caller reads each before the next."""
        number = 0
        while not self.consume(closing):
            self._count = number = number + 1
            if self.ended:
                kind = "array" if closing == "]" else "object"
                raise _syntax_error(self._path, number, f"the file ends inside the {kind}")
            yield number
            if not (self.consume(",") or self.ended or self._text.startswith(closing, self._at)):
                raise _syntax_error(self._path, number, "no comma follows this row")

    def require_end(self, kind: str) -> None:
        if not self.ended:
            raise _syntax_error(self._path, self._count, f"more follows the end of the {kind}")

    def key(self, number: int) -> str:
        if not ((quoted := self.value(number)).startswith('"') and self.consume(":")):
            raise _syntax_error(self._path, number, "expected a key in quotes, and a colon")
        return _SCANNER.decode(quoted)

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
