"""Speed perturbation. The index gets a copy of every row at each speed, so the planner and the cache see them all."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lowres.data.audio import SAMPLE_RATE
from lowres.data.checking import CheckedData
from lowres.data.derived import as_batches, derived, index_of
from lowres.data.examples import clips_of, group_id
from lowres.data.index import Example
from lowres.data.indexing import Indexed
from lowres.errors import counted

# Given an example whose clips have a new speed, returns it with all else adapted, or None if the model cannot take it.
Adapt = Callable[[dict[str, Any], float], Example | None]


def with_speeds(data: CheckedData, adapt: Adapt, *, reuse: bool = True) -> CheckedData:
    """Add the copies that `data.augment.speed` asks for. Without `reuse`, those in the cache are made again."""
    speeds, limit = data.spec.augment.speed, round(data.spec.max_seconds * SAMPLE_RATE)
    if speeds == [1] or data.refusal():
        return data
    copies = [
        [_at_speed(it, speed, limit, adapt, reuse) if speed != 1 else it for it in data.manifests] for speed in speeds
    ]
    notes = [
        f"at speed {speed:g}, {counted(count, 'row')} would not suit `data.max_seconds` or the model, "
        "and will be used at the recorded speed"
        for speed, copy in zip(speeds, copies, strict=True)
        if (count := sum(it.at_recorded_speed for it in copy))
    ]
    return replace(data, copies=copies, more_notes=[*data.more_notes, *dict.fromkeys(notes)])


def _at_speed(manifest: Indexed, speed: float, limit: int, adapt: Adapt, reuse: bool) -> Indexed:
    unchanged = 0

    def examples() -> Iterator[Example]:
        nonlocal unchanged
        for chunk in index_of(manifest).in_chunks():
            for example in chunk:
                perturbed = _perturbed(example, speed)
                adapted = adapt(perturbed, speed) if perturbed["samples"] <= limit else None
                unchanged += adapted is None
                yield adapted or example

    return derived(
        manifest,
        ["speed", speed, limit],
        lambda: as_batches(examples(), manifest),
        lambda: {"at_recorded_speed": unchanged},
        reuse=reuse,
    )


def _perturbed(example: Example, speed: float) -> dict[str, Any]:
    clips = [clip._replace(samples=max(1, int(clip.samples / speed)), perturbation=speed) for clip in clips_of(example)]
    lengths = [clip.samples for clip in clips]
    return {
        **example,
        "clips": [clip._asdict() for clip in clips],
        "group": group_id([example["group"], speed]),
        "all_samples": sum(lengths),
        "samples": max(lengths, default=0),
    }
