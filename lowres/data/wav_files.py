"""Write generated sound: as WAV files, or as text for the report."""

import base64
import io
from pathlib import Path

import numpy as np
import soundfile

from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import atomic_write
from lowres.files.locations import shown


def wav_bytes(samples: np.ndarray, rate: int) -> bytes:
    """Encode mono floats in 16 bits, which every player reads; or as floats, if 16 bits would clip them."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT" if np.abs(samples).max(initial=0) > 1 else "PCM_16", format="WAV")
    return file.getvalue()


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write the whole file or none of it, and make its folder if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as partial:
            partial.write_bytes(wav_bytes(samples, rate))
    except OSError as error:
        problem, fix = f"cannot write it: {error.strerror}", "choose a writable folder with room"
        raise LowresError(problem, where=shown(path), fix=fix, exit_code=ExitCode.RUN_FAILED) from error


def flac_base64(samples: np.ndarray, rate: int) -> str:
    """Encode mono floats for a page to play. Sound that 16 bits would clip is made quieter."""
    file = io.BytesIO()
    soundfile.write(file, samples / np.abs(samples).max(initial=1), rate, "PCM_16", format="FLAC")
    return base64.b64encode(file.getvalue()).decode()
