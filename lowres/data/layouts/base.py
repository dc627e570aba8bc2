"""The base class of all layouts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property

from lowres.data.fields import Fields
from lowres.data.rows import Row
from lowres.data.unread import KeyTree, key_tree, unread_keys


class Layout(ABC):
    name: str

    @property
    @abstractmethod
    def keys(self) -> Collection[str]:
        """The keys of a record that this layout reads. A nested one is written like `audio.path`."""

    @property
    def texts(self) -> Collection[str]:
        """The keys whose values are read as text, whatever their type in the file."""
        return ()

    @property
    def times(self) -> Collection[str]:
        """The keys whose values are times."""
        return ()

    @property
    def prompts(self) -> Collection[str]:
        """The keys that a row's prompt comes from."""
        return ()

    @cached_property
    def tree(self) -> KeyTree:
        return key_tree(self.keys)

    def unread(self, fields: Fields) -> list[str]:
        """The keys of this record that are not read."""
        return unread_keys(fields, self.tree)

    def notes(self, names: Collection[str]) -> Iterable[str]:
        """Notes for the user on a file whose records have these keys."""
        return ()

    def columns(self, fields: Fields) -> Fields:
        """The fields by which a usable record can be grouped, such as its speaker."""
        return fields

    @abstractmethod
    def row(self, fields: Fields) -> Row:
        """Convert a record to a `Row`. Raises BadRowError if the record is unusable."""
