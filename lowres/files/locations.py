"""The folders of lowres's shipped files, user profiles and caches, and helpers for paths."""

import errno
import os
from pathlib import Path

from lowres.errors import LowresError

MANIFEST_SUFFIXES = (
    ".json", ".jsonl", ".csv", ".tsv", ".txt", ".list", ".scp", ".gz", ".parquet", ".arrow", ".tar", ".tgz",
)  # fmt: skip


def shipped(name: str) -> Path:
    """Return the `profiles` or `recipes` folder: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def user_profiles() -> Path:
    return _user_folder("XDG_CONFIG_HOME", ".config") / "profiles"


def cache() -> Path:
    return _user_folder("XDG_CACHE_HOME", ".cache")


def encoder_cache() -> Path:
    return cache() / "encoded"


def converted_weights() -> Path:
    return cache() / "weights"


def indexes() -> Path:
    return cache() / "index"


def extracted_audio() -> Path:
    return cache() / "audio"


def decoded_audio() -> Path:
    return cache() / "decoded"


def is_on_hub(data: str) -> bool:
    return data.startswith("hf://")


def matching(pattern: Path) -> list[Path]:
    """Return the files that match a pattern with `*` in its last part."""
    return sorted(pattern.parent.glob(pattern.name)) if "*" in pattern.name and "**" not in pattern.name else []


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """Resolve a path that the user wrote, and refuse one that is too long for its file system."""
    # expanduser() raises on an unknown `~name`, which is a legal file name.
    expanded = os.path.expanduser(path)  # noqa: PTH111
    resolved = ((base or Path.cwd()) / expanded).resolve()
    # A lookup stops at the first missing folder, so each new name is also tried in a folder that exists.
    folder = nearest_existing(resolved)
    for probe in (resolved, *(folder / name for name in resolved.relative_to(folder).parts)):
        try:
            probe.lstat()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise too_long_error(path) from None
    return resolved


def too_long_error(path: str | Path) -> LowresError:
    text = str(path)
    return LowresError(
        f"the path `{text if len(text) <= 80 else f'{text[:40]}...{text[-40:]}'}` is too long for the file system",
        fix="shorten it; most file systems allow 255 bytes in a name, and 4,095 in a whole path",
    )


def nearest_existing(path: Path) -> Path:
    # Unlike Path.exists(), this never raises.
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110


def shown(path: Path) -> str:
    """Format a path for a message: relative if it is under the current folder."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def _user_folder(variable: str, default: str) -> Path:
    return absolute(os.environ.get(variable) or Path.home() / default) / "lowres"
