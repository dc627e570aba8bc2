"""What a layout is."""

from collections.abc import Collection
from typing import Protocol

from lowres.data.fields import Fields
from lowres.data.rows import Row


class Layout(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def keys(self) -> Collection[str]:
        """Those that it reads."""

    def row(self, fields: Fields) -> Row:
        """Raises BadRowError."""
