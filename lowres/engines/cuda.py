"""All that lowres asks of CUDA directly. Tests replace `visible_gpus`."""

import copy
import re
import subprocess
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from lowres.config.gpus import Gpu
from lowres.engines.reading import Reading


def visible_gpus() -> list[Gpu]:
    if not torch.cuda.is_available():
        return []
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    free = _free_bytes()
    return [
        Gpu(card.name, card.total_memory, card.major + card.minor / 10, free_bytes=free.get(f"GPU-{card.uuid}"))
        for card in cards
    ]


def built_for() -> list[str]:
    """Such as `sm_80`, and `compute_120` for code that is compiled when first run."""
    return [name for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))]


def _free_bytes() -> dict[str, int]:
    """By each card's UUID. Asking torch would leave the launcher holding a CUDA context on every card."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {uuid: int(mib) * 2**20 for uuid, mib in re.findall(r"(GPU-[\w-]+), (\d+)", output)}


def configure_kernels() -> None:
    # Otherwise a convolution in fp32 keeps only 10 bits of its inputs, and the card would change what is learnt.
    torch.backends.cudnn.allow_tf32 = False


def send(value: Any, device: torch.device) -> Any:
    """Copy the tensors in any nest of lists, tuples, dicts and dataclasses to the device, without waiting for it."""
    if isinstance(value, torch.Tensor):
        # A copy on the CPU too, where the meter only sees what its own thread makes.
        return (value.pin_memory() if device.type == "cuda" else value).to(device, non_blocking=True, copy=True)
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(send(item, device) for item in value)
    if isinstance(value, dict | UserDict):
        sent = copy.copy(value)
        sent.update({key: send(item, device) for key, item in value.items()})
        return sent
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{it.name: send(getattr(value, it.name), device) for it in fields(value) if it.init})
    return value


class CudaMeter:
    """For this process's current device."""

    def __init__(self, cap: int | None) -> None:
        self._cap = cap
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (cap or total) / total))

    def capacity(self) -> int:
        """What torch can hold, beside the CUDA context and other programs."""
        free, _ = torch.cuda.mem_get_info()
        reachable = free + torch.cuda.memory_reserved()
        return min(reachable, self._cap or reachable)

    def live(self) -> int:
        return torch.cuda.memory_allocated()

    def reserved(self) -> int:
        return torch.cuda.memory_reserved()

    @contextmanager
    def watching(self) -> Iterator[Reading]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        reading = Reading(before=torch.cuda.memory_allocated())
        yield reading
        reading.peak = torch.cuda.max_memory_allocated()
        reading.reserved = torch.cuda.max_memory_reserved()
