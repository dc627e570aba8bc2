"""List the places where the audio that a manifest names may be."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lowres.data.audio_folders import has_audio_suffix
from lowres.data.rows import BadRowError

# Where each format keeps its audio, from the manifest's folder. `{stem}` is the manifest's name without its ending.
_SUBFOLDERS = {"commonvoice": ("clips", "."), "ljspeech": ("wavs", "."), "fleurs": ("audio/{stem}", "{stem}", ".")}
# In these formats, a path may be relative to a recipe's folder, somewhere above the manifest.
_SEARCH_PARENT_FOLDERS = ("kaldi", "lhotse", "nemo", "speechbrain", "wenet", "fairseq", "ljspeech")
# SpeechBrain's paths begin with a variable such as {data_root} or $data_root.
_VARIABLE = re.compile(r"^(\$?\{\w+\}|\$\w+)/+")
_ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")


def audio_folders(manifest: Path, format: str, root: str | None) -> list[Path]:
    """Return the folders in which to look for a relative path, in order."""
    folder = Path(root) if root else manifest if manifest.is_dir() else manifest.parent
    own = [folder / name.format(stem=manifest.stem) for name in _SUBFOLDERS.get(format, (".",))]
    above = [*folder.parents] if format in _SEARCH_PARENT_FOLDERS else []
    # In a data set from the Hub, a path may be relative to the repository.
    repository = [it for it in folder.parents if it.parent.name == "snapshots"]
    return list(dict.fromkeys([folder, *own] if root else [*own, *above, *repository]))


def candidates(written: str, folders: Sequence[Path], remap: Mapping[str, str]) -> Iterator[tuple[Path, Path | None]]:
    """Yield the paths to try, each with the folder that it is relative to, if it is relative."""
    cleaned = written.strip().removeprefix("file://").replace("\\", "/")
    names = [written, cleaned, _VARIABLE.sub("", cleaned)]
    for prefix in sorted(remap, key=len, reverse=True):
        if cleaned.startswith(stem := prefix.replace("\\", "/").rstrip("/") + "/"):
            names = [str(Path(remap[prefix], cleaned[len(stem) :].lstrip("/")))]
            break
    else:
        if re.match(r"\w\w+://", cleaned):
            raise BadRowError("audio at a URL is not supported; download it, and point to it with `data.audio_remap`")
    # An id lacks its file's ending. LJSpeech and its imitations keep those files in `wavs`.
    for ending in ("", *(() if has_audio_suffix(cleaned) else _ENDINGS)):
        paths = [Path(os.path.expanduser(name + ending)) for name in dict.fromkeys(names)]  # noqa: PTH111
        bases = [*folders, folders[0] / "wavs"] if ending else folders
        yield from ((folder / it, None if it.is_absolute() else folder) for folder in bases for it in paths)
