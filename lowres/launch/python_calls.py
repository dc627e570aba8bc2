"""Run `plan_stage` and `launch_stages` in a process of their own.

A launcher handles signals, sets environment variables and starts processes, none of which suits a notebook's kernel.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lowres.config.schema import Schema
from lowres.errors import ExitCode, LowresError
from lowres.files.atomic import temporary_folder


class Request(Schema):
    stages: list[str | dict[str, Any]]
    profile: str
    assignments: list[str]
    dry_run: bool = False
    no_data: bool = False
    hours: float | None = None
    restart: bool = False
    extend: bool = False


def call(stages: Sequence[Any], profile: Any, overrides: Mapping[str, Any] | None, **flags: Any) -> list[Any]:
    """Return each stage's plan or run folder. Progress is copied to `sys.stderr`, where a notebook shows it."""
    if not (stages and all(isinstance(stage, str | os.PathLike | Mapping) for stage in stages)):
        raise LowresError("a stage must be a path or a dict", fix="give one such; only `launch_stages` takes a list")
    if not isinstance(profile, str | os.PathLike):
        raise LowresError("the profile must be a name or a path", fix='change its keys as in `{"profile.devices": 2}`')
    if not isinstance(overrides, Mapping | None):
        raise LowresError("`overrides` must be a dict", fix='write it like `{"batch_size": 16}`')
    plain = json.loads(json.dumps([list(stages), profile, overrides or {}], default=_as_plain))
    assignments = [f"{key}={_as_typed(value)}" for key, value in plain[2].items()]
    request = Request(stages=plain[0], profile=plain[1], assignments=assignments, **flags)
    with temporary_folder() as folder:
        (file := folder / "request.json").write_text(json.dumps(request.model_dump()), encoding="ascii")
        code = _run([sys.executable, "-m", "lowres.cli.from_python", str(file), str(reply := folder / "reply.json")])
        if not reply.exists():
            problem, fix = f"the launcher ended with exit code {code}", "see its output; the same call resumes"
            raise LowresError(problem, fix=fix, exit_code=ExitCode.RUN_FAILED)
        result = json.loads(reply.read_bytes())
    if "error" in result:
        raise LowresError(**result["error"])
    return result["results"]


def _run(command: list[str]) -> int:
    # In its own session it gets each interrupt once, from here. Its input closes if this process dies.
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # Jupyter sets FORCE_COLOR, with which rich would redraw its progress bar as thousands of lines.
    environment, interrupted = os.environ | {"TTY_COMPATIBLE": "0"}, False
    with subprocess.Popen(command, **pipes, env=environment, errors="replace", start_new_session=True) as process:
        assert process.stdout
        while process.returncode is None:
            try:
                for line in process.stdout:
                    print(line, end="", file=sys.stderr, flush=True)
                process.wait()
            except KeyboardInterrupt:
                interrupted = True
                process.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return process.returncode


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    with suppress(AttributeError):
        return value.tolist()  # NumPy's numbers and arrays
    raise LowresError(f"a stage cannot hold a `{type(value).__name__}`", fix="give text, numbers, lists and dicts")


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
