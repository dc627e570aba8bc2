"""List the audio files in a folder."""

import os
from pathlib import Path

from lowres.errors import LowresError
from lowres.files.atomic import read_errors
from lowres.files.locations import shown

AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 "  # noqa: SIM905
    ".mpeg .mpg .oga .ogg .opus .sph .w64 .wav .wave .webm .wma .wmv .wv".split()
)


def has_audio_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in AUDIO_SUFFIXES


def files_below(folder: Path) -> list[Path]:
    """Return the files in a folder and below it, without hidden ones, in the same order on any machine."""

    def fail(error: OSError) -> None:
        with read_errors(Path(error.filename)):
            raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := Path(parent).resolve()) not in seen  # a link may lead back to a folder above it
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        files += [Path(parent, name) for name in sorted(names) if is_new and not name.startswith(".")]
    return files


def audio_files(folder: Path, key: str | None = None) -> tuple[list[Path], list[Path]]:
    """Return the audio files in a folder and below it, by their endings, and the other files."""
    files = files_below(folder)
    if not (audio := [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]):
        fix = "name a folder of files such as .wav, .flac or .mp3"
        raise LowresError(f"the folder {shown(folder)} has no audio files", key=key, fix=fix)
    return audio, [path for path in files if path.suffix.lower() not in AUDIO_SUFFIXES]
