"""The native manifest: one JSON object a line, with `audio`, `response` and perhaps `prompt`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowres.config.locations import shown
from lowres.config.text_files import numbered_lines
from lowres.data.problems import Problem
from lowres.errors import LowresError, did_you_mean

_LAYOUT = 'write one row a line: {"audio": "clips/a.flac", "prompt": "...", "response": "..."}'


@dataclass(frozen=True)
class Row:
    number: int
    audio: str  # as written
    prompt: str | None
    response: str


class _Number(str):
    """A JSON number, kept as written: the answer 1.50 is not the answer 1.5."""


def read_rows(path: Path) -> Iterator[Row | Problem]:
    first = True
    for number, line in numbered_lines(path):
        text = line.strip()
        if not text:
            continue
        if first and (text.startswith("[") or text == "{"):
            raise LowresError("this is one JSON document, not JSON lines", where=f"{shown(path)}:{number}", fix=_LAYOUT)
        first = False
        try:
            yield _row(number, json.loads(text, parse_int=_Number, parse_float=_Number, object_pairs_hook=_fields))
        except json.JSONDecodeError as error:
            yield Problem(path, number, f"not JSON ({error.msg}, at column {error.colno})")
        except RecursionError:
            yield Problem(path, number, "its JSON nests too deeply")
        except ValueError as error:
            yield Problem(path, number, str(error))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for written, value in pairs:
        name = written.strip().lower()
        if name in fields and name in ("audio", "prompt", "response"):
            raise ValueError(f"`{name}` is given twice")
        fields[name] = value
    return fields


def _row(number: int, fields: Any) -> Row:
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    audio, prompt, response = (_text(fields, name) for name in ("audio", "prompt", "response"))
    if audio is None or response is None:
        missing = "audio" if audio is None else "response"
        raise ValueError(f"no `{missing}`; the row has {', '.join(fields) or 'no keys'}")
    if not audio.strip() or not response.strip():
        raise ValueError(f"`{'response' if audio.strip() else 'audio'}` is empty")
    if prompt is None:
        # Other keys are the user's own, but a misspelt `prompt` would silently train on the default one.
        for name in fields.keys() - {"prompt"}:
            if abs(len(name) - len("prompt")) <= 1 and did_you_mean(name, ["prompt"]):
                raise ValueError(f"no `prompt`, but `{name}`; did you mean `prompt`?")
    return Row(number, audio, prompt, response)


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"`{name}` holds half of a surrogate pair") from None
    return str(value)
