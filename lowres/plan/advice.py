"""Advice for a stage that does not fit: the smallest changes that would make it fit."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowres.config.loading import known_profiles, load_profile
from lowres.config.profile import Profile
from lowres.config.sizes import GIB
from lowres.errors import LowresError, counted
from lowres.plan.search import Option, SettingsSearch
from lowres.plan.trace_cache import TraceCache
from lowres.plan.workload import Workload

# Changes that do not affect the training result come first.
_CHANGES: list[dict[str, Any]] = [
    {"micro_batch_size": "auto"},
    {"encoder_cache": "auto"},
    {"gradient_checkpointing": "auto"},
    {"micro_batch_size": "auto", "gradient_checkpointing": "auto"},
    {"layer_streaming": "auto"},
    {"encoder_cache": False},
    {"encoder_cache": False, "layer_streaming": "auto"},
    {"zero_stage": 2},
    {"zero_stage": 3},
    {"zero_stage": 2, "offload": "optimizer"},
    {"dtype": "auto"},
    {"optimizer": "adamw_8bit"},
    {"quantization": "nf4"},
    {"tuning": "lora"},
    {"zero_stage": 3, "offload": "parameters"},
]
_MAX_SETTING_CHANGES = 3
_CAVEATS = {
    "parameters": " (slow, and the weights must fit in host memory)",
    "nf4": " (lossy, so it trains another model)",
}
_HOST_FLAG = "--set profile.host_memory="


def advise(traces: TraceCache, profile: Profile, workload: Workload, closest: Option) -> list[str]:
    """Return suggestions for the user. Each one has been planned, and is known to fit."""
    host = [f"{_HOST_FLAG}{math.ceil(closest.host_bytes / GIB)}GiB (on a host that has it)"]
    return [
        *host * closest.fits_device,
        *_setting_changes(traces, profile, workload),
        *_length_caps(traces, profile, workload),
        *_smallest_larger_profile(traces, profile, workload),
    ]


def for_a_short_host(advice: list[str]) -> list[str]:
    """Reword the advice for a launch on a host with too little available, where raising `host_memory` does nothing."""
    more = "have {} of host memory available: end other programs, or ask Slurm or Docker for more"
    return [more.format(it.removeprefix(_HOST_FLAG).split()[0]) if it.startswith(_HOST_FLAG) else it for it in advice]


def _fits(traces: TraceCache, profile: Profile, workload: Workload) -> bool:
    try:
        return SettingsSearch(traces, profile, workload).any_fits()
    except LowresError:  # settings that cannot go together
        return False


def _setting_changes(traces: TraceCache, profile: Profile, workload: Workload) -> Iterator[str]:
    found: list[dict[str, Any]] = []
    for change in _CHANGES:
        changed = profile.changed(**change)
        redundant = changed == profile or any(smaller.items() <= change.items() for smaller in found)
        if not redundant and len(found) < _MAX_SETTING_CHANGES and _fits(traces, changed, workload):
            found.append(change)
            flags = " ".join(f"--set profile.{key}={str(value).lower()}" for key, value in change.items())
            yield flags + "".join(_CAVEATS.get(value, "") for value in change.values())


def _length_caps(traces: TraceCache, profile: Profile, workload: Workload) -> Iterator[str]:
    for key in traces.task.options.limits(workload.train[:1]):
        if line := _length_cap(traces, profile, workload, key):
            yield line


def _length_cap(traces: TraceCache, profile: Profile, workload: Workload, key: str) -> str | None:
    """Suggest the highest value of the length limit `key` at which the stage fits, if there is one."""
    evaluation = workload.train[:0] if workload.evaluation is None else workload.evaluation
    trained, evaluated = (traces.task.options.limits(rows)[key] for rows in (workload.train, evaluation))

    def fits_under(cap: float) -> bool:
        kept = evaluation[evaluated <= cap]
        capped = replace(workload, train=workload.train[trained <= cap], evaluation=kept if len(kept) else None)
        return _fits(traces, profile, capped)

    caps = np.unique(trained)
    if not fits_under(caps[0]):
        return None
    cap = caps[bisect_left(caps, True, lo=1, key=lambda cap: not fits_under(cap)) - 1]
    if not workload.real:
        return f"--set {key}={cap:g}"
    lost = counted(int((trained > cap).sum() + (evaluated > cap).sum()), "row")
    return f"--set {key}={cap:g} --set data.too_long=skip (leaves out {lost} of {len(trained) + len(evaluated):,})"


def _smallest_larger_profile(traces: TraceCache, profile: Profile, workload: Workload) -> Iterator[str]:
    others = {}
    for name in known_profiles():
        try:
            others[name] = load_profile(name).profile
        except LowresError:
            continue  # `lowres profile check` reports invalid profiles
    for name, other in sorted(others.items(), key=lambda item: _total_bytes(item[1])):
        is_larger = other.memory_bytes >= profile.memory_bytes and _total_bytes(other) > _total_bytes(profile)
        kept = ("tuning", "host_memory", *["quantization"] * bool(traces.task.options.stored_in_nf4))
        on_this_host = other.model_copy(update={key: getattr(profile, key) for key in kept})
        if other.device == "cuda" and is_larger and _fits(traces, on_this_host, workload):
            tuning_flag = f" --set profile.tuning={profile.tuning}" if other.tuning != profile.tuning else ""
            yield f"--profile {name}" + tuning_flag
            return


def _total_bytes(profile: Profile) -> int:
    return profile.world_size * profile.memory_bytes
