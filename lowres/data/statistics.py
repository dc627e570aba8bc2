"""Statistics of checked data: its lengths, and the clips that are in both the training and the evaluation split."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lowres.data.audio import SAMPLE_RATE, Clip
from lowres.data.examples import clips_of
from lowres.data.index import Example, Index
from lowres.errors import counted, first_few
from lowres.files.locations import shown

_BINS = 10
_OUTLIERS_NAMED = 5
# Tukey's fence for values that are far out, in interquartile ranges.
_OUTLIER_IQRS = 3


@dataclass(frozen=True)
class Statistics:
    rows: int
    seconds: float  # of the rows' audio, a clip counting once for each row
    clips: int
    clip_seconds: float
    rows_per_clip: float
    histogram: list[dict[str, float]]  # of the rows' longest clips
    outliers: int
    longest_outliers: list[dict[str, object]]
    most_tokens: int


def statistics(index: Index, *, text_targets: bool = True) -> Statistics:
    """Without `text_targets`, the targets are audio, and do not count in `most_tokens`."""
    samples = index.column("samples")
    nonzero = samples[samples > 0]
    lengths = _distinct_clips(index)["samples"].to_numpy()
    clips = len(lengths)
    counts, edges = np.histogram(nonzero, _BINS, (0, nonzero.max(initial=1)))
    low, middle, high = np.quantile(nonzero, [0.25, 0.5, 0.75]) if len(nonzero) else (0, 0, 0)
    # Where most clips are of one length, one that is a little longer is no outlier.
    far = np.flatnonzero(samples > max(high + _OUTLIER_IQRS * (high - low), 1.5 * middle))
    longest = index.take(far[np.argsort(-samples[far], kind="stable")[:_OUTLIERS_NAMED]])
    return Statistics(
        rows=len(index),
        seconds=int(index.column("all_samples").sum()) / SAMPLE_RATE,
        clips=clips,
        clip_seconds=int(lengths.sum()) / SAMPLE_RATE,
        rows_per_clip=int(index.column("clip_count")[samples > 0].sum()) / max(clips, 1),
        histogram=[
            {"from_seconds": start / SAMPLE_RATE, "to_seconds": end / SAMPLE_RATE, "rows": int(count)}
            for count, start, end in zip(counts, edges, edges[1:], strict=False)
            if len(nonzero)
        ],
        outliers=len(far),
        longest_outliers=[
            {"file": row["file"], "row": row["row"], "seconds": row["samples"] / SAMPLE_RATE} for row in longest
        ],
        most_tokens=int((index.column("context") + index.column("targets") * text_targets).max(initial=0)),
    )


def overlapping_rows(train: Index, evaluation: Index) -> list[Example]:
    """Return the first row of each evaluation group whose audio overlaps the training audio."""
    firsts = list(evaluation.one_of_each_group())
    paths = pa.array({clip.path for example in firsts for clip in clips_of(example)}, pa.string())
    trained = defaultdict(list)
    for clips in _clips(train):
        for clip in clips.filter(compute.is_in(clips.field("path"), paths)).to_pylist():
            trained[clip["path"]].append(Clip(**clip))
    return [
        example
        for example in firsts
        if any(_overlap(clip, other) for clip in clips_of(example) for other in trained[clip.path])
    ]


def note_on_overlap(shared: list[Example]) -> str:
    rows = [f"{shown(Path(example['file']))}:{example['row']}" for example in shared]
    return f"`data.train` also has the audio of {counted(len(shared), 'clip')} of `data.eval`:{first_few(rows, 3)}"


def _clips(index: Index) -> Iterator[pa.StructArray]:
    return (cells.flatten() for cells in index.cells("clips", index.firsts))


def _distinct_clips(index: Index) -> pa.Table:
    """Return a table of the distinct clips. Rows with several clips may share some of them."""
    batches = [pa.RecordBatch.from_struct_array(clips) for clips in _clips(index)]
    if not batches:
        return pa.table({"samples": pa.array([], pa.int64())})
    return pa.Table.from_batches(batches).group_by(list(Clip._fields)).aggregate([])


def _overlap(one: Clip, other: Clip) -> bool:
    """Return whether two clips of a file overlap by over 5%. Rounding can make neighbours overlap by less."""
    start = max(clip.start * clip.speed for clip in (one, other))
    end = min((clip.start + clip.samples * clip.perturbation) * clip.speed for clip in (one, other))
    return end - start > min(one.samples, other.samples) / 20
