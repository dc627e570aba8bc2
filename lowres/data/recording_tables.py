"""Tables of what a check found for each audio file. They spare a later check the reading, and let a run resume.

A run's examples and their order depend on which files were usable when it began. If some have gone bad since, the
run's table gives their rows back, to be skipped when their steps come.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from lowres.data.decoders import AudioHeader
from lowres.data.recordings import Probe, Recording
from lowres.data.rows import AudioSource
from lowres.files.atomic import atomic_write, cache_file

Found = Mapping[AudioSource, Recording | str]

_COLUMNS = pa.schema(
    {
        "manifest": pa.int32(),  # see `manifest_number`
        "audio": pa.binary(),  # as the manifest has it, which need not be valid text
        "is_command": pa.bool_(),
        "frames": pa.int64(),  # 0 if it is unusable
        "rate": pa.int64(),
        "channels": pa.int32(),
        "has_bad_samples": pa.bool_(),
        "content": pa.int64(),
        "stamp": pa.int64(),
    },
    metadata={"format_version": "1"},
)
# The cache's tables also have what a check warns of, which does not decide a run's rows.
_CACHE_COLUMNS = _COLUMNS.insert(7, pa.field("peak", pa.float64())).insert(8, pa.field("cancels", pa.bool_()))
_UNUSABLE = "it was unusable when this run began"


def write_table(path: Path, found: Found) -> None:
    def rows() -> Iterator[tuple]:
        for origin, it in found.items():
            facts = (*AudioHeader(0, 0, 0), 0, 0) if isinstance(it, str) else (*it.header, it.content, it.stamp)
            yield 0, origin.text.encode(errors="surrogatepass"), origin.is_command, *facts

    columns = list(zip(*rows(), strict=True)) or [()] * len(_CACHE_COLUMNS)
    with cache_file(path) as file, pa.ipc.new_file(file, _CACHE_COLUMNS) as writer:
        writer.write_table(pa.table(dict(zip(_CACHE_COLUMNS.names, columns, strict=True)), _CACHE_COLUMNS))


def read_table(path: Path, manifest: int = 0) -> Found | None:
    """Read one manifest's recordings, which have no paths. Return None if the table is missing or damaged."""
    try:
        table = _read(path)
    except (OSError, ValueError):
        return None
    rows = table.filter(pa.array(table["manifest"].to_numpy() == manifest)).to_pydict().values()
    return {
        AudioSource(audio.decode(errors="surrogatepass"), is_command): (
            Recording("", AudioHeader(*header), content, stamp) if header[0] else _UNUSABLE
        )
        for _, audio, is_command, *header, content, stamp in zip(*rows, strict=True)
    }


def manifest_number(split: str, position: int) -> int:
    """Number the training manifests from 0 up, and the evaluation manifests from -1 down."""
    return position if split == "train" else -1 - position


def join_tables(train: Sequence[str], evaluation: Sequence[str], path: Path) -> None:
    """Write the tables of a stage's manifests into one file."""
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with atomic_write(path) as partial, pa.ipc.new_file(str(partial), _COLUMNS, options=options) as writer:
        for split, names in (("train", train), ("eval", evaluation)):
            for position, table in enumerate(_read(Path(name)).select(_COLUMNS.names) for name in names):
                number = pa.scalar(manifest_number(split, position), pa.int32())
                writer.write_table(table.set_column(0, "manifest", pa.repeat(number, len(table))))


def _read(path: Path) -> pa.Table:
    return pa.ipc.open_file(path.read_bytes()).read_all()


class EarlierCheck(NamedTuple):
    """Where a run has its table, and which of its manifests is meant."""

    table: Path
    manifest: int


def as_it_was(probe: Probe, origin: AudioSource, earlier: Found | None) -> Recording | str:
    """Return what the run's first check found, if the file has become unusable or usable since. Else what is there."""
    now = probe.found
    if earlier is None:  # the run is from before these tables, and before the check looked at samples
        return now if isinstance(now, str) else now._replace(header=now.header._replace(has_bad_samples=False))
    was = earlier.get(origin)
    if was is None or isinstance(was, str):
        return now if was is None or isinstance(now, str) else was
    if isinstance(now, str):
        return was._replace(path=probe.path, stamp=0)
    if now.content == was.content:
        return now._replace(header=was.header._replace(peak=now.header.peak, cancels=now.header.cancels))
    if was.header.has_bad_samples:
        return _UNUSABLE
    cut_short = now.header.frames / now.header.rate < was.header.frames / was.header.rate
    return was._replace(path=now.path, stamp=0) if cut_short or now.header.has_bad_samples else now
