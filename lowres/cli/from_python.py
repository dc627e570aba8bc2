"""The process behind `plan_stage` and `launch_stages`: `python -m lowres.cli.from_python REQUEST REPLY`."""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from lowres.cli.launch import mode_of, prepare, train_stages
from lowres.cli.options import require_valid_hours
from lowres.config.loading import load_profile, load_stage, stage_of_dict
from lowres.errors import LowresError
from lowres.files.streams import never_failing
from lowres.launch.configs import NodeAddress
from lowres.launch.planning import plan_stages
from lowres.launch.python_calls import Request
from lowres.libraries import built_in_kernels_only


def _results(request: Request) -> list[Any]:
    assignments, no_data = request.assignments, request.no_data
    require_valid_hours(request.hours, no_data=no_data)
    mode, source = mode_of(restart=request.restart, extend=request.extend), load_profile(request.profile, assignments)
    files = [
        load_stage(Path(stage), assignments, need_data=not no_data)
        if isinstance(stage, str)
        else stage_of_dict(stage, f"stage {number}", assignments, need_data=not no_data)
        for number, stage in enumerate(request.stages, 1)
    ]
    prepare(files, source, dry_run=request.dry_run)
    if request.dry_run:
        planned = plan_stages(files, source, rehearse=False, dry_run=True, no_data=no_data, hours=request.hours)
        return [stage.plan.model_dump() for stage in planned]
    if source.profile.nodes > 1:
        raise LowresError("`launch_stages` trains on one node", fix="run `lowres launch` on each node, or with --slurm")
    train_stages(files, source, NodeAddress(), mode, cpu=False)
    return [file.stage.output_dir for file in files]


def _stop_with_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    sys.stderr = never_failing(sys.stderr)
    threading.Thread(target=_stop_with_caller, daemon=True).start()
    request, reply = map(Path, sys.argv[1:])
    try:
        with built_in_kernels_only():
            result: dict[str, Any] = {"results": _results(Request.model_validate(json.loads(request.read_bytes())))}
    except LowresError as error:
        result = {"error": {name: getattr(error, name) for name in ("problem", "where", "fix", "key", "exit_code")}}
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if reply.parent.exists():
        reply.write_text(json.dumps(result), encoding="ascii")


if __name__ == "__main__":
    main()
