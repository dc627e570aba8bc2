"""Read the Whisper features that LTU-AS users have already extracted: one `.npz` file for each clip."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np

from lowres.data.decoders import AudioError

_KEY = "arr_0"


def features_names(audio: str) -> list[str]:
    """Return the names that a clip's features file may have. They join the last three folders and the stem of its path.

    The first is LTU's own, to which the root, or the lack of any folder, is a folder with an empty name.
    """
    text = audio.strip().replace("\\", "/")
    path = PurePosixPath(text)
    choices = text.split("/")[-4:-1] or [""], [folder for folder in path.parts[:-1] if folder != "/"][-3:]
    return list(dict.fromkeys("_".join([*folders, path.stem]) + ".npz" for folders in choices))


def require_shape(path: Path, shape: list[int] | None) -> None:
    """Check the shape and dtype of a features file, reading only its header."""
    with _as_audio_error(path), zipfile.ZipFile(path) as archive, archive.open(f"{_KEY}.npy") as file:
        is_v1 = np.lib.format.read_magic(file) == (1, 0)
        found, _, dtype = (np.lib.format.read_array_header_1_0 if is_v1 else np.lib.format.read_array_header_2_0)(file)
        _require(list(found), dtype, shape)


def read_features(path: Path, shape: list[int]) -> np.ndarray:
    with _as_audio_error(path), np.load(path, allow_pickle=False) as file:
        values = file[_KEY]
        _require(list(values.shape), values.dtype, shape)
        if not np.isfinite(values).all():
            raise ValueError("its values are not finite")
    return values


def _require(found: list[int], dtype: np.dtype, shape: list[int] | None) -> None:
    if dtype.kind != "f" or found != (shape or found):
        raise ValueError(f"it holds {found} of {dtype}, and this Whisper makes {shape} floats")


@contextmanager
def _as_audio_error(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise AudioError(path) from None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise AudioError(path, f"as features: {error}") from error
