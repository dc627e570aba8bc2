"""Find a model's files, in its folder or in the Hugging Face cache, and record what `lowres fetch` has downloaded."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest

OFFLINE_VARIABLE = "HF_HUB_OFFLINE"


class Location(NamedTuple):
    """A model's folder or Hub repository, and the revision, as the libraries take them."""

    path: str
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> "Location":
        """Parse a folder, a Hub name, or `NAME@REVISION`."""
        repository, _, revision = name.partition("@")
        return cls(name) if Path(name).is_absolute() else cls(repository, revision or None)


def at_commit(name: str, commit: str) -> str:
    return f"{Location.parse(name).path}@{commit}"


def _record_path(name: str) -> Path:
    return locations.cache() / "fetched" / f"{digest([name, *map(os.environ.get, ('HF_HOME', 'HF_HUB_CACHE'))])}.json"


def record_fetch(name: str, files: list[str]) -> None:
    with cache_file(_record_path(name)) as file:
        file.write(json.dumps({"format_version": 1, "files": files}).encode())


def _fetched_files(name: str) -> list[Path] | None:
    with suppress(OSError, ValueError, KeyError):
        files = list(map(Path, json.loads(_record_path(name).read_bytes())["files"]))
        return files if all(map(Path.exists, files)) else None
    return None


def is_fetched(name: str) -> bool:
    return _fetched_files(name) is not None


def fetched_offline(name: str) -> list[Path] | None:
    """Return what was fetched under this name, unless the user wants the Hub to be asked again."""
    is_offline = os.environ.get(OFFLINE_VARIABLE, "1").upper() in ("1", "ON", "YES", "TRUE")
    return _fetched_files(name) if is_offline else None


def model_location(name: str) -> Location:
    """Return where to load a model from: its folder in the Hub's cache if it was fetched, and otherwise its name.

    Unlike setting HF_HUB_OFFLINE, this also works in a process that has already imported the libraries.
    """
    given = Location.parse(name)
    for fetched in (name, given.path):
        # In the Hub's cache, a folder is named by its commit.
        if (files := fetched_offline(fetched)) and (fetched == name or files[0].parent.name == given.revision):
            return Location(str(files[0].parent))
    return given


def model_files(name: str) -> list[Path]:
    """Return the files in a model's folder or, for a Hub name, the files that have been downloaded so far."""
    location = model_location(name)
    folder = Path(location.path)
    if not folder.is_absolute():
        from huggingface_hub import try_to_load_from_cache

        config = None
        with suppress(ValueError):  # a malformed name, which planning will report
            config = try_to_load_from_cache(location.path, "config.json", revision=location.revision)
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.iterdir())
