"""Workers whose convolutions fail, as they would on a bad card or with a bad install."""

import os

ILLEGAL_ACCESS = "CUDA error: an illegal memory access\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
# Python runs it in every process. Only the workers have a status folder.
_START_UP = """
import os
if "LOWRES_STATUS_FOLDER" in os.environ:
    import torch
    def broken(*_):
        raise RuntimeError({message!r})
    torch.nn.Conv1d.forward = broken
"""


def broken_workers(folder, message):
    """The variables under which they fail with this message."""
    (folder / "sitecustomize.py").write_text(_START_UP.format(message=message))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
