"""A manifest's rows, each with its audio found and measured."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lowres.config.locations import absolute
from lowres.config.stage import DataSpec
from lowres.data.audio import SAMPLE_RATE, count_samples
from lowres.data.manifest import Row, read_rows
from lowres.data.problems import Kind, Problem
from lowres.errors import LowresError


@dataclass(frozen=True)
class Clip:
    row: Row
    path: Path
    samples: int  # after any truncation


def max_samples(spec: DataSpec) -> int:
    return round(spec.max_seconds * SAMPLE_RATE)


def read_clips(manifest: Path, spec: DataSpec) -> tuple[list[Clip], list[Problem]]:
    @cache  # many rows may name one file
    def probe(written: str) -> tuple[Path, int] | str:
        try:
            path = _find(written, manifest.parent)
            return path, count_samples(path)
        except LowresError as error:
            return f"{error.problem}: {error.where}"
        except (OSError, ValueError, RuntimeError) as error:
            return f"`audio` is not a usable path ({error})"

    clips, problems = [], []
    limit = max_samples(spec)
    for row in read_rows(manifest):
        if isinstance(row, Problem):
            problems.append(row)
            continue
        found = probe(row.audio)
        if isinstance(found, str):
            problems.append(Problem(manifest, row.number, found))
            continue
        path, samples = found
        if samples > limit:
            reason = f"the clip lasts {samples / SAMPLE_RATE:.2f} s, and `data.max_seconds` is {spec.max_seconds:g}"
            problems.append(Problem(manifest, row.number, reason, Kind.TOO_LONG))
        if samples <= limit or spec.too_long == "truncate":
            clips.append(Clip(row, path, min(samples, limit)))
    return clips, problems


def audio_paths(manifest: Path) -> Iterator[Path]:
    """Each file that the manifest names, once, without opening it."""
    for written in dict.fromkeys(row.audio for row in read_rows(manifest) if isinstance(row, Row)):
        with suppress(OSError, ValueError, RuntimeError):
            yield _find(written, manifest.parent)


def _find(written: str, folder: Path) -> Path:
    path = absolute(written, folder)
    return path if path.exists() else absolute(written.strip().replace("\\", "/"), folder)
