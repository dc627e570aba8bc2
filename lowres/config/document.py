"""YAML values that remember where each was written, through `extends` and `--set`."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowres.errors import LowresError

Key = tuple[str | int, ...]
Unsets = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Origin:
    where: str
    folder: Path  # relative paths in the value start here


@dataclass
class Document:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)

    @classmethod
    def of(cls, values: dict[str, Any], origin: Origin) -> "Document":
        """Return a copy of values that were all given in one place."""
        return cls(copy.deepcopy(values), dict.fromkeys(_keys(values, ()), origin))

    def origin(self, key: Key) -> Origin:
        """Return where the key was written or, if it was not, where its nearest enclosing section was."""
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def get(self, key: Key) -> Any:
        value: Any = self.values
        for name in key:
            if isinstance(value, list) and isinstance(name, int):
                value = value[name]
            else:
                value = value.get(name) if isinstance(value, dict) else None
        return value

    def put(self, key: Key, value: Any) -> None:
        section: Any = self.values
        for name in key[:-1]:
            if isinstance(section, dict) and not isinstance(section.get(name), dict | list):
                section[name] = {}
            section = section[name]
        section[key[-1]] = value

    def overlaid(self, top: "Document", unsets: Unsets) -> "Document":
        """Merge `top` over this. Lists and scalars are replaced. Setting a key unsets those in `unsets[key]`."""
        stale = {other for name in top.values for other in unsets.get(name, ())}
        kept = {name: value for name, value in self.values.items() if name not in stale}
        replaced = {key for key in top.origins if key and not isinstance(top.get(key), dict)}
        origins = {
            key: origin
            for key, origin in self.origins.items()
            if not any(key[:end] in replaced for end in range(len(key)))
        }
        return Document(merged(kept, top.values), origins | top.origins)

    @contextmanager
    def locating_errors(self, default: Key = ()) -> Iterator[None]:
        """Add the file and line to any error that names a key. One that names none is about `default`, if given."""
        try:
            yield
        except LowresError as error:
            key = tuple(error.key.split(".")) if error.key else default
            if key and not error.where:
                error.where = self.origin(key).where
            raise


def _keys(value: Any, key: Key) -> Iterator[Key]:
    yield key
    for name, item in value.items() if isinstance(value, dict) else ():
        yield from _keys(item, (*key, name))


def with_parents(
    path: Path,
    read: Callable[[Path], Document],
    find: Callable[[str, Path], Path],
    unsets: Unsets,
    children: tuple[Path, ...] = (),
) -> Document:
    """Read a file, merged over the files that it extends. `find(name, child)` returns the path of a parent."""
    document = read(path)
    name = document.values.pop("extends", None)
    if name is None:
        return document
    with document.locating_errors(("extends",)):
        if not isinstance(name, str):
            raise LowresError("`extends` takes one name or path", key="extends", fix="write `extends: base.yaml`")
        parent = find(name, path)
        chain = (*children, path)
        if parent in chain:
            circle = " -> ".join(file.name for file in (*chain, parent))
            raise LowresError(f"`extends` goes in a circle: {circle}", key="extends", fix="remove one of these links")
    return with_parents(parent, read, find, unsets, chain).overlaid(document, unsets)


def merged(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for name, value in top.items():
        below = result.get(name)
        result[name] = merged(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return result
