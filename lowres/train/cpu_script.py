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
    PartialState(cpu=True)  # or each process would believe that it is the only one
    # As Python itself would start it.
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
