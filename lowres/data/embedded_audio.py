"""Audio that is in no file of its own, put into one: a Parquet cell's, or what a shell command prints."""

import hashlib
import subprocess
from pathlib import Path

from lowres.data.rows import BadRowError
from lowres.files import locations
from lowres.files.atomic import cache_file

_COMMAND_SECONDS = 600


def keep(content: bytes) -> Path:
    """Named by its content and never rewritten, so that the encoder cache knows it again."""
    name = hashlib.sha256(content).hexdigest()[:32]
    path = locations.extracted_audio() / name[:2] / name
    if not path.exists() or path.stat().st_size != len(content):
        with cache_file(path) as file:
            file.write(content)
    return path


def output_of(command: str, folder: Path) -> Path:
    """Only for a stage that says `data.allow_commands: true`."""
    try:
        done = subprocess.run(
            ["bash", "-c", command], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BadRowError(f"its command ran for over {_COMMAND_SECONDS} s") from None
    if done.returncode or not done.stdout:
        last_words = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["it printed nothing"]
        raise BadRowError(f"its command gave no audio (exit code {done.returncode}): {last_words[0]}")
    return keep(done.stdout)
