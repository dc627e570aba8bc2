"""Record what `lowres fetch` has downloaded, so that later commands do not need to contact the Hub."""

import json
import os
from contextlib import suppress
from pathlib import Path

from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.stamps import digest

OFFLINE_VARIABLE = "HF_HUB_OFFLINE"


def _record_path(name: str) -> Path:
    return locations.cache() / "fetched" / f"{digest([name, *map(os.environ.get, ('HF_HOME', 'HF_HUB_CACHE'))])}.json"


def record_fetch(name: str, files: list[str]) -> None:
    with cache_file(_record_path(name)) as file:
        file.write(json.dumps({"format_version": 1, "files": files}).encode())


def is_fetched(name: str) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return all(Path(file).exists() for file in json.loads(_record_path(name).read_bytes())["files"])
    return False


def model_location(name: str) -> str:
    """Return where to load a model from: its folder in the Hub's cache if it was fetched, and otherwise its name.

    Unlike setting HF_HUB_OFFLINE, this also works in a process that has already imported the libraries.
    """
    wants_hub = os.environ.get(OFFLINE_VARIABLE, "1").upper() not in ("1", "ON", "YES", "TRUE")
    files = model_files(name) if not wants_hub and is_fetched(name) else []
    return str(files[0].parent) if files else name


def model_files(name: str) -> list[Path]:
    """Return the files in a model's folder or, for a Hub name, the files that have been downloaded so far."""
    folder = Path(name)
    if not folder.is_absolute():
        from huggingface_hub import try_to_load_from_cache

        config = None
        with suppress(ValueError):  # a malformed name, which planning will report
            config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return sorted(folder.iterdir())
