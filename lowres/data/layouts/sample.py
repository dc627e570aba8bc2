"""A file's first records, from which its layout is chosen, and the keys that `data.columns` names in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lowres.config.schema import as_list
from lowres.config.stage import Columns
from lowres.data.fields import Fields, key_paths, nested_value, normalize_name


@dataclass(frozen=True)
class Sample:
    """The keys of a file's records, and its first few records."""

    names: Sequence[str]
    records: Sequence[Fields]
    is_table: bool = False  # its names are from a line that is taken as the header

    @classmethod
    def of(cls, records: Sequence[Fields]) -> "Sample":
        return cls(list(dict.fromkeys(name for fields in records for name in fields)), records)

    @cached_property
    def paths(self) -> list[str]:
        """The keys, nested ones included."""
        return list(dict.fromkeys([*self.names, *key_paths(list(self.records))]))

    def values(self, path: str) -> list[object]:
        return [value for fields in self.records if (value := nested_value(fields, path)) is not None]


def stated_columns(columns: Columns | None) -> dict[str, list[str]]:
    """Return the keys that `data.columns` names for each role, as they are spelt in a record."""
    given = columns.model_dump(exclude={"time_unit"}, exclude_none=True) if columns else {}
    return {role: [_as_path(name) for name in as_list(names)] for role, names in given.items()}


def _as_path(name: str) -> str:
    return re.sub(r"\[(\d+)\]", r".\1", normalize_name(name))
