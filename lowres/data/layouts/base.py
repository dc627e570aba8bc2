"""The protocol that every layout implements."""

from collections.abc import Collection
from typing import Protocol

from lowres.data.fields import Fields
from lowres.data.rows import Row


class Layout(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def keys(self) -> Collection[str]:
        """The keys of a record that this layout reads."""

    def row(self, fields: Fields) -> Row:
        """Convert a record to a `Row`. Raises BadRowError if the record is unusable."""
