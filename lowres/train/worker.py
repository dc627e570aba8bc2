"""What `accelerate launch` runs on every rank: `python -m lowres.train.worker PLAN`."""

import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from lowres.errors import ExitCode, LowresError
from lowres.libraries import heavy_imports
from lowres.train.control import Control, Stopped

_LESS_MEMORY = "stop other programs that use the device, or plan for less memory with `--set profile.memory=...`"
_LESS_MEMORY_OR_REINSTALL = f"{_LESS_MEMORY}. If `lowres doctor --train` fails too, reinstall torch"


def work(control: Control) -> dict[str, Any]:
    """Run the stage, and return how it ended, as fields of `RankStatus`."""
    # These slow imports come late, so that signals and the launcher's death are handled while they load.
    with heavy_imports():
        from lowres.device import cuda
        from lowres.models.pretrained import silence_transformers
        from lowres.train.oom_recovery import PeerOomError, RankOomError
        from lowres.train.stage_run import run

    silence_transformers()
    # DeepSpeed causes this warning, and the user can do nothing about it.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        run(Path(sys.argv[1]), control).close()
    except PeerOomError:
        pass  # that rank reports it
    except RankOomError as error:
        fix = "use `lowres launch`, which starts again with smaller micro-batches"
        return _failed(LowresError(str(error), fix=fix)) | {"oom": error.report}
    except RuntimeError as error:
        if cause := cuda.library_memory_error(error):
            problem = f"a CUDA library failed, perhaps for lack of memory: {cause}"
            return _failed(LowresError(problem, fix=_LESS_MEMORY_OR_REINSTALL))
        if not cuda.is_out_of_memory(error):
            raise
        return _failed(LowresError(f"out of memory outside a micro-batch: {error}", fix=_LESS_MEMORY))
    except LowresError as error:
        return _failed(error)
    return {"state": "done"}


def _failed(reason: object) -> dict[str, Any]:
    return {"state": "failed", "message": str(reason), "exit_code": int(ExitCode.RUN_FAILED)}


def main() -> None:
    control = Control()
    try:
        control.install_handlers()
        try:
            outcome = work(control)
        except Exception:
            outcome = _failed(traceback.format_exc().rstrip())
        control.update_status(**outcome)
    except Stopped as stop:  # torchrun's signal may also come while a failure is being reported
        outcome = {"state": "stopped", "exit_code": 128 + stop.number}
        control.update_status(**outcome)
    if outcome.get("message") and not control.supervised:
        print(f"error: {outcome['message']}", file=sys.stderr)
    sys.exit(outcome.get("exit_code", 0))


if __name__ == "__main__":
    main()
