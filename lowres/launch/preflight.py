"""Whether this machine is the one that the profile describes."""

import psutil

from lowres.config.gpus import BF16_CAPABILITY
from lowres.config.loading import ProfileFile
from lowres.config.sizes import format_bytes
from lowres.errors import ExitCode, LowresError, counted
from lowres.plan.plan import Plan

_OTHER_WAYS = "choose another profile, or pass --cpu to rehearse this one on the CPU; --dry-run needs no GPU"
# One model of card reports slightly different totals under different drivers.
_MEMORY_TOLERANCE = 0.97


def require_machine(source: ProfileFile) -> None:
    profile = source.profile
    if profile.device == "cpu":
        return
    from lowres.engines import cuda  # imports torch

    gpus = cuda.visible_gpus()
    if len(gpus) < profile.devices:
        raise _mismatch(source, f"{counted(profile.devices, 'GPU')}, and torch sees {len(gpus) or 'none'} here")
    for number, gpu in enumerate(gpus[: profile.devices]):
        found = f"and GPU {number} ({gpu.name}) has"
        if gpu.memory_bytes < profile.memory_bytes * _MEMORY_TOLERANCE:
            needed = f"{format_bytes(profile.memory_bytes)} a GPU, {found} {format_bytes(gpu.memory_bytes)}"
            raise _mismatch(source, needed, f"pass `--set profile.memory={gpu.memory_bytes // 2**20}MiB`, ")
        if any(choice.dtype == "bf16" for choice in profile.choices()) and not gpu.has_bf16:
            needed = f"compute capability {BF16_CAPABILITY} for bf16, {found} {gpu.compute_capability}"
            raise _mismatch(source, needed, "pass `--set profile.dtype=fp16`, ")


def host_shortfall(plan: Plan) -> str | None:
    """A note, not an error: the estimate is rough, and swap may cover it."""
    needed, total = plan.memory.host_bytes or 0, psutil.virtual_memory().total
    if needed <= total:
        return None
    return f"the workers may need {format_bytes(needed)} of host memory, and this machine has {format_bytes(total)}"


def _mismatch(source: ProfileFile, needed: str, first_way: str = "") -> LowresError:
    return LowresError(
        f"the profile `{source.name}` needs {needed}", fix=first_way + _OTHER_WAYS, exit_code=ExitCode.WRONG_MACHINE
    )
