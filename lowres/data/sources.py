"""Turn what `data.train` and `data.eval` name into manifests: a file, a folder, a pattern, or a data set on the Hub."""

import json
from contextlib import suppress
from pathlib import Path

from lowres.config.stage import Source
from lowres.data.audio_folders import has_audio_suffix
from lowres.data.containers import fairseq, folders, kaldi, lhotse_pairs, tars
from lowres.data.hub import hub_paths
from lowres.data.split_names import require_one_split, require_one_split_of_shards
from lowres.errors import LowresError
from lowres.files.locations import is_on_hub, matching
from lowres.files.text import numbered_lines

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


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
    names = [path for path in sorted(folder.glob("*")) if not path.name.startswith(".")]
    for suffixes in (".parquet", ".arrow", tars.SUFFIXES):
        if shards := [path for path in names if path.name.endswith(suffixes)]:
            if suffixes == tars.SUFFIXES and any(path.is_dir() or has_audio_suffix(path.name) for path in names):
                break  # the archives that the audio came in
            require_one_split_of_shards(folder, shards)
            return shards
    if (folder / "dataset_dict.json").is_file():
        require_one_split(folder, [path.name for path in names if path.is_dir()])
        return [file for path in names if path.is_dir() for file in _in_folder(path)]
    return [folder]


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
