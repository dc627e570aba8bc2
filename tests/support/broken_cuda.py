"""Workers whose convolutions fail, as they would on a bad card or with a bad install."""

from tests.support.mishaps import in_workers

ILLEGAL_ACCESS = "CUDA error: an illegal memory access\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
_BREAK = """
import torch
def broken(*_):
    raise RuntimeError({message!r})
torch.nn.Conv1d.forward = broken
"""


def broken_workers(folder, message):
    """The variables under which they fail with this message."""
    return in_workers(folder, _BREAK.format(message=message))
