"""When nothing fits: the smallest changes with which something would."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowres.config.loading import known_profiles, load_profile
from lowres.config.profile import Profile
from lowres.errors import LowresError, counted
from lowres.plan.choice import Chooser
from lowres.plan.forecast import Forecaster
from lowres.plan.workload import Workload

# Exact changes come first.
_CHANGES: list[dict[str, Any]] = [
    {"micro_batch_size": "auto"},
    {"encoder_cache": "auto"},
    {"gradient_checkpointing": "auto"},
    {"micro_batch_size": "auto", "gradient_checkpointing": "auto"},
    {"zero_stage": 2},
    {"zero_stage": 3},
    {"zero_stage": 2, "offload": "optimizer"},
    {"dtype": "auto"},
    {"optimizer": "adamw_8bit"},
    {"quantization": "nf4"},
    {"tuning": "lora"},
    {"zero_stage": 3, "offload": "parameters"},
]
_MOST_SETTINGS = 3


def advise(forecaster: Forecaster, profile: Profile, workload: Workload) -> list[str]:
    """Each line has been planned, and fits."""
    return [
        *_settings(forecaster, profile, workload),
        *_length_caps(forecaster, profile, workload),
        *_profiles(forecaster, profile, workload),
    ]


def _fits(forecaster: Forecaster, profile: Profile, workload: Workload) -> bool:
    try:
        return Chooser(forecaster, profile, workload).choose().option.fits
    except LowresError:  # settings that cannot go together
        return False


def _settings(forecaster: Forecaster, profile: Profile, workload: Workload) -> Iterator[str]:
    found: list[dict[str, Any]] = []
    for change in _CHANGES:
        changed = profile.changed(**change)
        needless = changed == profile or any(smaller.items() <= change.items() for smaller in found)
        if not needless and len(found) < _MOST_SETTINGS and _fits(forecaster, changed, workload):
            found.append(change)
            flags = " ".join(f"--set profile.{key}={value}" for key, value in change.items())
            yield flags + (
                " (slow, and the weights must fit in host memory)" if "parameters" in change.values() else ""
            )


def _length_caps(forecaster: Forecaster, profile: Profile, workload: Workload) -> Iterator[str]:
    for key in forecaster.task.against_limits(workload.train[:1]):
        if line := _length_cap(forecaster, profile, workload, key):
            yield line


def _length_cap(forecaster: Forecaster, profile: Profile, workload: Workload, key: str) -> str | None:
    evaluation = workload.train[:0] if workload.evaluation is None else workload.evaluation
    trained, evaluated = (forecaster.task.against_limits(rows)[key] for rows in (workload.train, evaluation))

    def fits_under(cap: float) -> bool:
        kept = evaluation[evaluated <= cap]
        capped = replace(workload, train=workload.train[trained <= cap], evaluation=kept if len(kept) else None)
        return _fits(forecaster, profile, capped)

    caps = np.unique(trained)
    if not fits_under(caps[0]):
        return None
    cap = caps[bisect_left(caps, True, lo=1, key=lambda cap: not fits_under(cap)) - 1]
    if not workload.real:
        return f"--set {key}={cap:g}"
    lost = counted(int((trained > cap).sum() + (evaluated > cap).sum()), "row")
    return f"--set {key}={cap:g} --set data.too_long=skip (leaves out {lost} of {len(trained) + len(evaluated):,})"


def _profiles(forecaster: Forecaster, profile: Profile, workload: Workload) -> Iterator[str]:
    others = {}
    for name in known_profiles():
        try:
            others[name] = load_profile(name).profile
        except LowresError:
            continue  # `lowres profile check` is the place for that
    for name, other in sorted(others.items(), key=lambda item: item[1].world_size * item[1].memory_bytes):
        if (
            other.device == "cuda"
            and other != profile
            and _fits(forecaster, other.changed(tuning=profile.tuning), workload)
        ):
            yield f"--profile {name}" + (
                f" --set profile.tuning={profile.tuning}" if other.tuning != profile.tuning else ""
            )
            return
