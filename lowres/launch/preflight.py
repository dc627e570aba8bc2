"""Whether this machine is the one that the profile describes."""

from lowres.config.gpus import BF16_CAPABILITY
from lowres.config.loading import ProfileFile
from lowres.config.sizes import format_bytes
from lowres.engines import cuda
from lowres.errors import ExitCode, LowresError, counted

_OTHER_WAYS = "choose another profile, or pass --cpu to rehearse this one on the CPU; --dry-run needs no GPU"
# One model of card reports slightly different totals under different drivers.
_MEMORY_TOLERANCE = 0.97


def require_machine(source: ProfileFile) -> None:
    profile = source.profile
    if profile.device == "cpu":
        return
    gpus = cuda.visible_gpus()
    if len(gpus) < profile.devices:
        raise _mismatch(source, f"{counted(profile.devices, 'GPU')}, and torch sees {len(gpus) or 'none'} here")
    for number, gpu in enumerate(gpus[: profile.devices]):
        found = f"and GPU {number} ({gpu.name}) has"
        if gpu.memory_bytes < profile.memory_bytes * _MEMORY_TOLERANCE:
            needed = f"{format_bytes(profile.memory_bytes)} a GPU, {found} {format_bytes(gpu.memory_bytes)}"
            raise _mismatch(source, needed, f"pass `--set profile.memory={gpu.memory_bytes // 2**20}MiB`, ")
        if profile.choices()[0].dtype == "bf16" and not gpu.has_bf16:
            needed = f"compute capability {BF16_CAPABILITY} for bf16, {found} {gpu.compute_capability}"
            raise _mismatch(source, needed, "pass `--set profile.dtype=fp16`, ")


def _mismatch(source: ProfileFile, needed: str, first_way: str = "") -> LowresError:
    return LowresError(
        f"the profile `{source.name}` needs {needed}", fix=first_way + _OTHER_WAYS, exit_code=ExitCode.WRONG_MACHINE
    )
