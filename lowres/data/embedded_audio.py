"""Save audio that has no file of its own to the cache: the bytes of a Parquet cell, or a shell command's output."""

import hashlib
import subprocess
from pathlib import Path

from lowres.data.rows import BadRowError
from lowres.files import locations
from lowres.files.atomic import cache_file

_TIMEOUT_SECONDS = 600


def cache_audio(content: bytes) -> Path:
    """Save audio under a hash of its content. The file is never rewritten, so its encoder cache entry stays valid."""
    name = hashlib.sha256(content).hexdigest()[:32]
    path = locations.extracted_audio() / name[:2] / name
    if not path.exists() or path.stat().st_size != len(content):
        with cache_file(path) as file:
            file.write(content)
    return path


def run_audio_command(command: str, folder: Path) -> Path:
    """Run a manifest's shell command, and cache the audio that it prints. Only for `data.allow_commands: true`."""
    try:
        done = subprocess.run(
            ["bash", "-c", command], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise BadRowError(f"its command ran for over {_TIMEOUT_SECONDS} s") from None
    if done.returncode or not done.stdout:
        last_line = done.stderr.decode(errors="replace").strip().splitlines()[-1:] or ["it printed nothing"]
        raise BadRowError(f"its command gave no audio (exit code {done.returncode}): {last_line[0]}")
    return cache_audio(done.stdout)
