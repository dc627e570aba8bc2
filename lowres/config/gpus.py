"""The GPU catalogue. Memory is the lowest total that PyTorch was seen to report for the card."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lowres.config.sizes import GIB
from lowres.errors import LowresError, suggest

# torch's is_bf16_supported() also counts slow emulation, so the capability decides.
BF16_CAPABILITY = 8.0
FLASH_CAPABILITY = 8.0


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    compute_capability: float
    # Set only in the catalogue: dense half-precision FLOPs per second, and memory bandwidth in bytes per second.
    flops: float = 0.0
    bandwidth: float = 0.0
    free_bytes: int | None = None  # only a real card has this

    @property
    def has_bf16(self) -> bool:
        return self.compute_capability >= BF16_CAPABILITY

    @property
    def has_flash_attention(self) -> bool:
        return self.compute_capability >= FLASH_CAPABILITY


@cache
def catalogue() -> dict[str, Gpu]:
    with Path(__file__).with_name("gpus.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["id"]: Gpu(
                row["name"],
                int(float(row["memory_gib"]) * GIB),
                float(row["compute_capability"]),
                float(row["tflops"]) * 1e12,
                float(row["bandwidth_gb_s"]) * 1e9,
            )
            for row in csv.DictReader(file)
        }


def find_gpu(name: str) -> Gpu:
    """Look up a GPU by id or name, ignoring case, spaces and dashes."""
    for gpu_id, gpu in catalogue().items():
        if _normalized(name) in (_normalized(gpu_id), _normalized(gpu.name)):
            return gpu
    raise LowresError(
        f"the GPU catalogue has no `{name}`",
        key="gpu",
        fix=f"{suggest(name, catalogue())}. For another card, name one of its generation and set `memory`",
    )


def _normalized(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
