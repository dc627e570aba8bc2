"""The record that is saved for each answer."""

from collections.abc import Mapping
from typing import Any

from lowres.data.examples import clips_of
from lowres.data.index import Example

# The record has these already, the last as its `reference`.
_REPEATED = ("audio", "prompt", "response")


def prediction_record(example: Example, answer: str, *, complete: bool) -> dict[str, Any]:
    given = {name: example[name] for name in ("file", "row", "prompt", "reference")}
    return given | {"audio": [clip.path for clip in clips_of(example)], "prediction": answer, "complete": complete}


def with_columns(record: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Add a manifest's columns to a record. One whose name is taken gets `manifest_` before it."""
    merged = dict(record)
    for name in (name for name in columns if name and name not in _REPEATED):
        free = name
        while free in merged or free == "format_version":
            free = f"manifest_{free}"
        merged[free] = columns[name]
    return merged
