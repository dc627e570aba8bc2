"""Find the keys of a record that nothing reads, and tell the user about them."""

import re
from collections.abc import Iterable
from functools import lru_cache

from lowres.data.fields import Fields

# For each key that is read, the keys that are read inside it. These are empty if the whole value is read.
KeyTree = dict[str, "KeyTree"]
# No more are collected, since a file may have other keys in every row.
_MAX_KEYS = 200
# In these formats, `data.columns` cannot name a prompt or a response.
_WITHOUT_COLUMNS = ("messages", "kaldi", "lhotse")
# Such a key may change what a row means, so it is named first.
_SIGNIFICANT = re.compile(
    r"(^|[._])(prompt|instruction|question|query|context|input|system|history|start|begin|end|stop|offset)($|_)"
)


class UnreadKeys:
    """Collects keys, each with the first row that has it."""

    def __init__(self) -> None:
        self.first_rows: dict[str, int] = {}

    def add(self, keys: Iterable[str], row: int) -> None:
        for key in keys:
            if key not in self.first_rows and len(self.first_rows) < _MAX_KEYS:
                self.first_rows[key] = row


def key_tree(paths: Iterable[str]) -> KeyTree:
    tree: KeyTree = {}
    for path in paths:
        tree.setdefault(path, {})  # a table's column may have a dot in its name
        branch = tree
        for name in path.split("."):
            branch = branch if name.isdecimal() else branch.setdefault(name, {})
    return tree


def unread_keys(fields: Fields, tree: KeyTree) -> list[str]:
    """Return the paths of a record's keys that are not in the tree."""
    found = []
    for name, value in fields.items():
        if (inner := tree.get(name)) is None:
            found.append(name)
            if type(value) is dict:
                found += [f"{name}.{key}" for key in value if is_significant(key)]
        elif inner and type(value) is not str:
            for item in value if isinstance(value, list) else [value]:
                found += [f"{name}.{key}" for key in unread_keys(item, inner)] if isinstance(item, dict) else ()
    return found


@lru_cache(1024)
def is_significant(key: str) -> bool:
    return bool(_SIGNIFICANT.search(key))


def note_on_unread(keys: Iterable[str], format: str) -> str:
    ordered = sorted(keys, key=is_significant, reverse=True)
    *first, last = [f"`{key if key.isprintable() else ascii(key)[1:-1]:.60}`" for key in ordered]
    listed = f"{', '.join(first)} and {last}" if first else last
    advice = ", unless named in `data.columns`" if format not in _WITHOUT_COLUMNS and is_significant(ordered[0]) else ""
    return f"{listed}{', and perhaps others,' * (len(ordered) >= _MAX_KEYS)} will not be read{advice}"
