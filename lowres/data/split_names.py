"""Refuse a folder whose names show that it holds several splits, so that test data is never trained on by accident."""

import re
from collections.abc import Iterable
from pathlib import Path

from lowres.errors import LowresError
from lowres.files.locations import shown

_SPLIT = re.compile(r"(?<![a-z])(train|dev|val|test|eval)(ing|id|idation|uation|elopment)?(?![a-z])", re.IGNORECASE)


def is_split_name(name: str) -> bool:
    return bool(_SPLIT.search(name))


def require_one_split_of_shards(folder: Path, shards: list[Path]) -> None:
    suffix = shards[0].suffix
    # Hugging Face puts any split's name before a dash.
    before_dash = {f"{it.name.partition('-')[0]}-*{suffix}" for it in shards if "-" in it.name and suffix == ".parquet"}
    known = {
        f"{it.name[: found.end()]}*{it.suffix}": found[1].lower() for it in shards if (found := _SPLIT.search(it.name))
    }
    if len(before_dash) >= len(known):
        require_one_split(folder, before_dash)
    elif len(set(known.values())) > 1:
        require_one_split(folder, known)


def require_one_split_of_subfolders(folder: Path, subfolders: Iterable[Path]) -> None:
    """`subfolders` are relative to the folder."""
    known = {}
    for path in subfolders:
        if found := _SPLIT.search(text := str(path)):
            known[text[: found.end()] + text[found.end() :].partition("/")[0]] = found[1].lower()
    if len(set(known.values())) > 1:
        require_one_split(folder, known)


def require_one_split(folder: Path, choices: Iterable[str]) -> None:
    ordered = sorted(choices, key=lambda name: ("train" not in name.lower(), name))
    if len(ordered) > 1:
        fix = f"add one of these to the path: {', '.join(f'`/{name}`' for name in ordered[:10])}"
        names = sorted(re.split(r"-?\*", name)[0] for name in ordered)
        raise LowresError(f"this folder holds several splits: {', '.join(names[:10])}", where=shown(folder), fix=fix)
