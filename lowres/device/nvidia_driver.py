"""Query nvidia-smi for the GPUs and the driver, and explain why torch cannot use them."""

import math
import os
import re
import subprocess
from typing import NamedTuple

# The oldest driver that runs each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}
# torch's builds, the newest first: the CUDA version, the index, and the compute capabilities that each runs on.
_BUILDS = [(13, "cu130", 7.5, math.inf), (12, "cu126", 5.0, 9.0)]


class Card(NamedTuple):
    uuid: str
    name: str
    driver: str
    free_bytes: int | None  # None where nvidia-smi does not know, as under MIG


class Mismatch(NamedTuple):
    problem: str
    fix: str

    @property
    def warning(self) -> str:
        """The text of a warning, for a command that continues without the GPU."""
        return f"warning: the GPU is not used: {self.problem}\n  fix: {self.fix}"


def _query(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def listed_cards() -> list[Card]:
    output = _query("uuid,name,driver_version,memory.free")
    return [
        Card(uuid, name, driver, int(mib) * 2**20 if mib.isdigit() else None)
        for uuid, name, driver, mib in re.findall(r"^(GPU-[\w-]+), (.+), (\d[\d.]*), (.+)$", output, re.MULTILINE)
    ]


def mismatch(torch_version: str, torch_cuda: str | None) -> Mismatch | None:
    """Explain why this torch sees no GPU. Return None if the machine has none, or if the user has hidden them all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not (cards := listed_cards()):
        return None
    driver = int(cards[0].driver.partition(".")[0])
    found = f"nvidia-smi lists {cards[0].name} with driver {cards[0].driver}, but torch {torch_version}"
    needed = _OLDEST_DRIVER.get(int(torch_cuda.partition(".")[0]), 0) if torch_cuda else 0
    if torch_cuda and driver >= needed:
        hidden = f"check that CUDA_VISIBLE_DEVICES={visible} names a card; " if visible else ""
        fix = f"{hidden}`python -c 'import torch; torch.cuda.init()'` prints CUDA's own error"
        return Mismatch(f"{found}, built for CUDA {torch_cuda}, cannot use it", fix)
    build = f"is built for CUDA {torch_cuda}, which needs driver {needed}" if torch_cuda else "is built without CUDA"
    if not (index := _index_for(driver)):
        return Mismatch(f"{found} {build}", f"update the driver to {_OLDEST_DRIVER[13]} or later")
    command = f"pip install --force-reinstall torch=={torch_version.partition('+')[0]} --index-url {index}"
    return Mismatch(f"{found} {build}", f"run `{command}`")


def _index_for(driver: int) -> str | None:
    """Return the pip index of the newest torch build that the driver and all the GPUs can run."""
    # This is a separate query, since an old driver rejects any query with this field.
    capabilities = [float(text) for text in re.findall(r"^\d+\.\d+$", _query("compute_cap"), re.MULTILINE)]
    for version, name, oldest, newest in _BUILDS:
        if driver >= _OLDEST_DRIVER[version] and all(oldest <= it <= newest for it in capabilities):
            return f"https://download.pytorch.org/whl/{name}"
    return None
