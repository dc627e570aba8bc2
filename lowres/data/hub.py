"""Download a data set's files from the Hugging Face Hub, into the Hub's own cache."""

import glob
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from lowres.data.audio_folders import AUDIO_SUFFIXES, files_below, has_audio_suffix
from lowres.errors import LowresError
from lowres.files.hub_cache import fetched_offline

_FORM = "write it as `hf://datasets/OWNER/NAME/PATTERN`, with a pattern such as `data/train-*.parquet`"
_BESIDE_A_MANIFEST = (
    "text",
    "segments",
    "utt2spk",
    "*.wrd",
    "*.ltr",
    "*recordings*.json*",
    *(f"*{it}" for end in AUDIO_SUFFIXES for it in (end, end.upper())),
)


def hub_paths(name: str) -> list[Path]:
    return fetched_offline(name) or download_data(name)


@cache
def download_data(name: str) -> list[Path]:
    """Download what a name such as `hf://datasets/OWNER/NAME@REVISION/PATTERN` matches, and return its paths."""
    from huggingface_hub import errors, parse_hf_uri, snapshot_download

    try:
        uri = parse_hf_uri(name)
    except ValueError as error:
        raise LowresError("this is not the name of a data set's files", where=name, fix=_FORM) from error
    pattern = uri.path_in_repo.strip("/")
    if uri.type != "dataset" or not pattern or ".." in pattern.split("/"):
        raise LowresError("this is not the name of a data set's files", where=name, fix=_FORM)

    def download(revision: str | None, patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(uri.id, repo_type="dataset", revision=revision, allow_patterns=patterns))
        except errors.GatedRepoError as error:
            fix = "accept its terms on the Hub, and run `hf auth login`"
            raise LowresError("this data set is gated", where=name, fix=fix) from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            fix = "check its name and revision; for a private one, run `hf auth login`"
            raise LowresError("the Hub has no such data set", where=name, fix=fix) from error
        except (OSError, ValueError, errors.HTTPError) as error:
            fix = "run `lowres fetch` on this stage where the Hub can be reached, with the same cache"
            raise LowresError(f"cannot download it: {error}".partition("\n")[0], where=name, fix=fix) from error

    snapshot = download(uri.revision, named := [pattern, f"{pattern}/*"])
    if not (paths := [snapshot / it for it in sorted(glob.glob(pattern, root_dir=snapshot, recursive=True))]):  # noqa: PTH207
        raise LowresError(f"the data set has no file that matches `{pattern}`", where=name, fix=_FORM)
    files = [file for path in paths for file in (files_below(path) if path.is_dir() else [path])]
    if not any(map(_holds_audio, files)):
        # A manifest's audio is in its folder, or else anywhere in the data set.
        for folders in ({file.parent for file in files}, {snapshot}):
            prefixes = [f"{glob.escape(str(it.relative_to(snapshot)))}/".removeprefix("./") for it in folders]
            download(
                snapshot.name, [*named, *(prefix + ending for prefix in prefixes for ending in _BESIDE_A_MANIFEST)]
            )
            if any(has_audio_suffix(file.name) for folder in folders for file in files_below(folder)):
                break
    return paths


def _holds_audio(path: Path) -> bool:
    with suppress(pa.ArrowException, OSError):
        if path.suffix == ".parquet":
            return "binary" in parquet.read_schema(path).to_string()
    return has_audio_suffix(path.name) or path.name.endswith((".arrow", ".tar", ".tar.gz", ".tgz"))
