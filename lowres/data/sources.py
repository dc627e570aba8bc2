"""Turn what `data.train` and `data.eval` name into manifests: a file, a folder, a pattern, or a data set on the Hub."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lowres.config.stage import Source
from lowres.data.containers import fairseq, folders, kaldi, lhotse_pairs, tars
from lowres.data.hub import hub_paths
from lowres.errors import LowresError
from lowres.files.locations import is_on_hub, matching, shown
from lowres.files.text import numbered_lines

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SHARDS = ("*.parquet", "*.tar", "*.arrow")
_SPLIT_NAME = re.compile(r"(train|dev|val|test|eval)(ing|id|idation|uation)?(?![a-z])", re.IGNORECASE)


def paths_of(source: Source) -> list[Path]:
    """Return the files or folders that a source names. Those on the Hub are downloaded."""
    if is_on_hub(source.path):
        return hub_paths(source.path)
    path = Path(source.path)
    return [path] if path.exists() else matching(path) or [path]


def manifests_in(source: Source) -> list[Source]:
    """Return one source for each manifest. A Kaldi folder gives its `wav.scp`, and a folder with none gives itself."""
    paths = paths_of(source)
    if len(paths) == 1 and paths[0].name in kaldi.FILES and paths[0].with_name("wav.scp").is_file():
        paths = [paths[0].parent]
    files = [file for path in paths for file in (_in_folder(path) if path.is_dir() else _listed_shards(path))]
    return [source.changed(path=str(file)) for file in files]


def files_of(source: Source) -> list[Path]:
    """Return the files on which one manifest's rows depend, beside its audio."""
    path = Path(source.path)
    if path.is_dir() or folders.is_text_of_audio(path):
        return folders.files_of(path)
    if path.name == "wav.scp":
        return kaldi.files_in(path.parent)
    return [path, lhotse_pairs.recordings_of(path), *fairseq.text_files(path)]


def _in_folder(folder: Path) -> list[Path]:
    for name in ("wav.scp", *_METADATA):
        if (folder / name).is_file():
            return [folder / name]
    with suppress(OSError, ValueError, KeyError, TypeError):  # `save_to_disk` may leave other Arrow files beside these
        return [
            folder / Path(it["filename"]).name for it in json.loads((folder / "state.json").read_bytes())["_data_files"]
        ]
    if shards := next(filter(None, (sorted(folder.glob(pattern)) for pattern in _SHARDS)), None):
        _require_one_split(folder, _splits_of(shards))
        return shards
    subfolders = [path for path in sorted(folder.glob("*/")) if not path.name.startswith(".")]
    if (folder / "dataset_dict.json").is_file():
        _require_one_split(folder, [path.name for path in subfolders])
        return [file for path in subfolders for file in _in_folder(path)]
    kinds = {found[1].lower() for path in subfolders if (found := _SPLIT_NAME.match(path.name))}
    if len(kinds) > 1 and not any(path.suffix in (".tsv", ".csv", ".jsonl", ".json") for path in folder.iterdir()):
        _require_one_split(folder, [path.name for path in subfolders if _SPLIT_NAME.match(path.name)])
    return [folder]


def _splits_of(shards: list[Path]) -> set[str]:
    """Return a pattern for each split. Hugging Face puts a split's name before a dash."""
    suffix = shards[0].suffix
    before_dash = {f"{it.name.partition('-')[0]}-*{suffix}" for it in shards if "-" in it.name and suffix != ".tar"}
    known = {f"{found[0]}*{suffix}" for it in shards if (found := _SPLIT_NAME.match(it.name))}
    return before_dash if len(before_dash) >= len(known) else known


def _require_one_split(folder: Path, choices: Iterable[str]) -> None:
    ordered = sorted(choices, key=lambda name: (not name.lower().startswith("train"), name))
    if len(ordered) > 1:
        fix = f"add one of these to the path: {', '.join(f'`/{name}`' for name in ordered[:10])}"
        names = sorted(re.split(r"-?\*", name)[0] for name in ordered)
        raise LowresError(f"this folder holds several splits: {', '.join(names[:10])}", where=shown(folder), fix=fix)


def _listed_shards(path: Path) -> list[Path]:
    """Return the tar files that a WeNet shard list names, or else the path itself."""
    if path.suffix != ".list" or not path.is_file():
        return [path]
    with suppress(LowresError):  # opening it as a manifest reports this
        names = (line.strip() for _, line in numbered_lines(path) if line.strip())
        if (first := next(names, "")).endswith(tars.SUFFIXES):
            # Like the paths of audio, they may be relative to a recipe's folder.
            folder = next((it for it in path.parents if (it / first).exists()), path.parent)
            return [folder / name for name in (first, *names)]
    return [path]
