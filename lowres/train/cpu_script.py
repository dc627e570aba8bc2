"""Start a user's script under DDP or ZeRO on the CPU: `python -m lowres.train.cpu_script SCRIPT ...`."""

import os
import runpy
import sys
from pathlib import Path

from accelerate import PartialState

from lowres.engines.zero.deepspeed_internals import adapt_to_cpu

if __name__ == "__main__":
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        adapt_to_cpu()
    PartialState(cpu=True)  # without this, each process would run as if it were the only one
    # Set argv and the import path as `python SCRIPT` would.
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
