"""Narrow a profile to what a stage's earlier weights allow, or turn it into a rehearsal on the CPU."""

from collections.abc import Iterator

import psutil

from lowres.config.profile import Profile
from lowres.config.settings import Settings
from lowres.errors import LowresError
from lowres.run.folder import ModelRecord


def without_quantization(profile: Profile) -> Profile:
    if "none" not in profile.quantization:
        problem = "`init_from` holds fully tuned weights, which cannot be loaded into quantized layers"
        raise LowresError(problem, key="init_from", fix="pass `--set profile.quantization=none`")
    return profile.changed(quantization="none")


def in_stored_nf4(profile: Profile, key: str, *, can_quantize: bool) -> tuple[Profile, list[str]]:
    """Fix the quantization to NF4, in which the model under this stage key is stored. Add a note."""
    stored = f"`{key}` is stored in NF4"
    if profile.tuning == "full":
        fix = "pass `--set profile.tuning=lora`, or name the unquantized model that it was made from"
        raise LowresError(f"{stored}, whose weights cannot be trained with `tuning: full`", key=key, fix=fix)
    if not can_quantize:
        problem = f"`init_from` holds fully tuned weights, which cannot be loaded into quantized layers, and {stored}"
        raise LowresError(problem, key=key, fix="name the unquantized model that it was made from")
    overruled = "" if "nf4" in profile.quantization else f", and not the profile's {' or '.join(profile.quantization)}"
    return profile.changed(quantization="nf4"), [
        f"{stored}, so the plan uses nf4{overruled}; its codes stay as they are"
    ]


def keeping_quantization(profile: Profile, earlier: ModelRecord | None) -> tuple[Profile, list[str]]:
    """Fix the quantization to that of the run that is resumed, whose weights have adapted to it. Add a note."""
    offered = {settings.quantization for settings in profile.choices()}
    if earlier is None or earlier.task or offered == {earlier.quantization}:
        return profile, []
    flag = f"quantization={earlier.quantization}"
    if earlier.quantization not in offered:
        warning = f"warning: the run was trained with `{flag}`, which this profile leaves out"
        return profile, [f"{warning}; to keep it, pass `--set profile.{flag}`"]
    return profile.changed(quantization=earlier.quantization), [f"the run keeps `{flag}`, as it was trained so far"]


def rehearsal_profile(profile: Profile, chosen: Settings, free_host_bytes: int | None = None) -> Profile:
    """Return a CPU profile with the settings that were chosen for the GPUs, and micro-batches that fit this host."""
    # For these keys the profile's value stays, so that the planner decides again and gives its notes.
    decided_again = ("micro_batch_size", "encoder_cache", "packing")
    kept = {key: getattr(chosen, key) for key in profile.allowed if key not in decided_again}
    for key in ("gradient_checkpointing", "selective_checkpointing"):  # the host may need it where the GPUs do not
        kept[key] = True if getattr(chosen, key) else getattr(profile, key)
    kept["layer_streaming"] = bool(chosen.layer_streaming)
    host_bytes = free_host_bytes or psutil.virtual_memory().total
    kept["host_memory"] = f"{host_bytes // 2**10}KiB" if chosen.layer_streaming else "auto"
    if chosen.layer_streaming and "nf4" in profile.quantization:  # this host may not hold the weights in fp32
        kept["quantization"] = list(dict.fromkeys([chosen.quantization, "nf4"]))
    return profile.changed(**kept | {"device": "cpu", "dtype": "fp32", "memory": "auto"})


def rehearsal_notes(name: str, chosen: Settings, rehearsed: Settings) -> Iterator[str]:
    """Say how a rehearsal differs from the settings that were chosen for the GPUs."""
    yield f"this is a rehearsal of `{name}` on the CPU, in fp32 where the profile has {chosen.dtype}"
    if rehearsed.quantization != chosen.quantization:
        yield (
            "warning: this host cannot hold the weights in fp32, so the rehearsal uses NF4 where the GPUs would not; "
            "a launch that resumes it keeps NF4, so start the real run with --restart"
        )
