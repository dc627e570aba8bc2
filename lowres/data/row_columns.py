"""The manifest's own columns of each example, which the index keeps as JSON for splits and for error analysis."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowres.data.fields import normalize_name
from lowres.data.index import Example, Index
from lowres.errors import LowresError, suggest


def as_columns(fields: Mapping[str, Any]) -> str:
    """Return the fields that hold one value, as JSON. Lists and objects are left out."""
    single = {name: value for name, value in fields.items() if isinstance(value, str | int | float | None)}
    return json.dumps({name: None if _is_not_finite(value) else value for name, value in single.items()})


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def columns_of(example: Example) -> dict[str, Any]:
    return json.loads(example["columns"] or "{}")


def group_by_columns(index: Index, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the examples' positions for each value of a column, or for each combination if there are several."""
    groups = defaultdict(list)
    for position, values in enumerate(zip(*(column_values(index, name, "--by") for name in names), strict=True)):
        groups[", ".join(values)].append(position)
    return {value: np.array(groups[value]) for value in sorted(groups, key=_numbers_in_order)}


def _numbers_in_order(text: str) -> tuple[int, str]:
    return len(text) if text.isdecimal() else 0, text


def column_values(index: Index, name: str, asked_by: str, key: str | None = None) -> list[str]:
    """Return each example's value in a column, as text. It is empty for a row without one."""
    values, names, wanted = [], set(), normalize_name(name)
    for cells in index.cells("columns", np.arange(len(index))):
        for columns in (json.loads(text or "{}") for text in cells.to_pylist()):
            names.update(columns)
            value = columns.get(wanted, columns.get(name))
            values.append(value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value))
    if values and names.isdisjoint((wanted, name)):
        fix = suggest(name, sorted(names)) if names else "add it to the manifest"
        raise LowresError(f"{asked_by} is `{name}`, and the rows have no such column", key=key, fix=fix)
    return values
