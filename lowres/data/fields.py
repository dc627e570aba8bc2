"""Read and validate the values in one record of a manifest."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from lowres.config.stage import TimeUnit
from lowres.data.rows import BadRowError, Samples

Fields = dict[str, Any]
KEEP_EMPTY_HINT = " (`data.empty_responses: keep` trains on such rows)"
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")


@lru_cache(1024)
def normalize_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def normalize_keys(pairs: Sequence[tuple[str, Any]]) -> Fields:
    """Return the fields by normalized name. A duplicate name gets Ellipsis, which is an error only if it is read."""
    fields = {normalize_name(key): value for key, value in pairs}
    if len(fields) < len(pairs):
        fields |= {name: ... for name, count in Counter(normalize_name(name) for name, _ in pairs).items() if count > 1}
    return fields


def nested_value(value: Any, path: str) -> Any:
    """Return the value at a path such as `audio.path`, or None. In a list, a number picks an item, and a name all."""
    if not path:
        return value
    name, _, rest = path.partition(".")
    if isinstance(value := unpacked(value), dict):
        return value[path] if path in value else nested_value(value.get(name), rest)
    if not isinstance(value, list):
        return None
    if name.isdecimal():
        return nested_value(value[int(name)], rest) if int(name) < len(value) else None
    found = [nested_value(item, path) for item in value]
    return found if any(item is not None for item in found) else None


def key_paths(value: Any, prefix: str = "") -> Iterator[str]:
    """Yield the path of every key, nested ones included."""
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield prefix + name
            yield from key_paths(inner, f"{prefix}{name}.")


def unpacked(value: Any) -> Any:
    """Return the list or object that a table's cell spells in JSON or as Python prints it, or else the value itself."""
    if type(value) is str and value[:1] + value[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):  # which reads literals, and runs nothing
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(value)), object_pairs_hook=normalize_keys)
    return value


def value_of(fields: Fields, name: str | None) -> Any:
    value = fields.get(name)  # type: ignore[arg-type]
    if value is ...:
        raise BadRowError(f"`{name}` is given twice")
    return None if value != value else value  # pandas writes NaN for an empty cell


def text_of(fields: Fields, name: str | None) -> str | None:
    value = fields.get(name)  # type: ignore[arg-type]
    if type(value) is not str:
        value = value_of(fields, name)
        if value is None or type(value) in (int, float):
            return None if value is None else str(value)
        raise BadRowError(f"`{name}` must be text")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadRowError(f"`{name}` holds half of a surrogate pair")
    return value


def required_text(fields: Fields, name: str, *, may_be_empty: bool = False) -> str:
    text = text_of(fields, name)
    if text is None and name not in fields:
        raise BadRowError(f"no `{name}`; the row has {', '.join(fields) or 'no keys'}")
    if text is not None and text.strip():
        return text
    if not may_be_empty:
        raise BadRowError(f"`{name}` is empty")
    return ""


def response_of(fields: Fields, name: str, *, keeps_empty: bool) -> str:
    if (text := required_text(fields, name, may_be_empty=True)) or keeps_empty:
        return text
    raise BadRowError(f"`{name}` is empty{KEEP_EMPTY_HINT}")


def time_of(fields: Fields, name: str | None, unit: TimeUnit = "seconds") -> float | None:
    """Return a time in seconds, or as `Samples` if that is its unit."""
    text = text_of(fields, name)
    if text is None or not text.strip():
        return None
    try:
        time = float(text)
    except ValueError:
        time = math.nan
    if unit == "seconds" and abs(time) < 1e9:
        return time
    if unit != "seconds" and abs(time) < 1e12 and not _GROUPED_THOUSANDS.fullmatch(text):
        if unit == "milliseconds":
            return time / 1000
        if time.is_integer():
            return Samples(time)
    example = "1.5" if unit == "seconds" else "1500"
    raise BadRowError(f"`{name}` is `{text[:30]}`, and must be in {unit}, written like {example}")


def objects_of(fields: Fields, name: str) -> list[Fields]:
    items = unpacked(value_of(fields, name)) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"`{name}` must be a list of objects")
    return items
