"""Decode long recordings before a run starts. In its first steps, that would look like a stall."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import compute

from lowres.data.audio import MAX_SAMPLES_SKIPPED, Clip, lacks_copy, make_copy
from lowres.data.decoders import AudioError
from lowres.data.index import Index
from lowres.data.pool import Pool
from lowres.errors import counted
from lowres.files import locations

_PART_OF_THE_FILE = ["path", "channel", "speed"]


def decode_long_recordings(indexes: Iterable[Path], say: Callable[[str], None]) -> None:
    clips = list(filter(_lacks_copy, dict.fromkeys(clip for path in indexes for clip in _late_clips(Index(path)))))
    if not clips:
        return
    say(f"decoding {counted(len(clips), 'long recording')} once, into {locations.decoded_audio()}")
    with Pool(None, processes=False) as pool:
        without_room = sum(not made for made in pool.map(_make_copy, ((clip,) for clip in clips)))
    if without_room:
        say(f"the cache has no room for {without_room:,} of them, whose segments will be slow to read")


def _late_clips(index: Index) -> Iterable[Clip]:
    """Yield a clip for each recording, channel and speed that has segments far from the start."""
    for cells in index.cells("clips", index.firsts):
        clips = pa.Table.from_struct_array(cells.flatten())
        late = clips.filter(compute.field("start") >= MAX_SAMPLES_SKIPPED).group_by(_PART_OF_THE_FILE).aggregate([])
        yield from (Clip(samples=1, start=MAX_SAMPLES_SKIPPED, **row) for row in late.to_pylist())


# A file that has gone bad is handled when its rows are read, as `data.bad_rows` says.
def _lacks_copy(clip: Clip) -> bool:
    with suppress(AudioError):
        return lacks_copy(clip)
    return False


def _make_copy(_: None, clip: Clip) -> bool:
    with suppress(AudioError):
        return make_copy(clip)
    return True
