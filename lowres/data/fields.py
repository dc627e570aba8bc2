"""Read and validate the values in one record of a manifest."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from lowres.data.rows import BadRowError

Fields = dict[str, Any]
KEEP_EMPTY_HINT = " (`data.empty_responses: keep` trains on such rows)"


@lru_cache(1024)
def normalize_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def normalize_keys(pairs: Sequence[tuple[str, Any]]) -> Fields:
    """Return the fields by normalized name. A duplicate name gets Ellipsis, which is an error only if it is read."""
    fields = {normalize_name(key): value for key, value in pairs}
    if len(fields) < len(pairs):
        fields |= {name: ... for name, count in Counter(normalize_name(name) for name, _ in pairs).items() if count > 1}
    return fields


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


def seconds_of(fields: Fields, name: str | None) -> float | None:
    text = text_of(fields, name)
    if text is None or not text.strip():
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not abs(seconds) < 1e9:
        raise BadRowError(f"`{name}` is `{text[:30]}`, and must be in seconds, written like 1.5")
    return seconds


def objects_of(fields: Fields, name: str) -> list[Fields]:
    items = value_of(fields, name) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"`{name}` must be a list of objects")
    return items
