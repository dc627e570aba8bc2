"""Follow a run that was moved or copied, together with the files that its stage names."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowres.config.stage import Stage
from lowres.config.task_names import TaskName
from lowres.files.locations import matching
from lowres.run.folder import PLAN_FILE, RunFolder

_NOT_PATHS = ("prompt", "system_prompt")


def stored_stage(run: RunFolder, *, prefer_old: bool = False) -> Stage | None:
    """Return the stage that the run was last launched with, or None if its plan is missing or damaged.

    If the run has moved since, so has each path that now exists at the same place relative to the run. With
    `prefer_old`, a path stays if it still exists.
    """
    for plan in (run.path / PLAN_FILE, run.final / PLAN_FILE, run.home.path / PLAN_FILE):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stage = Stage.model_validate(json.loads(plan.read_bytes())["stage"])
            return _moved_stage(stage, run.home.path, prefer_old)
    return None


def _moved_stage(stage: Stage, now: Path, prefer_old: bool) -> Stage:
    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _NOT_PATHS else moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        path = os.path.normpath(now / os.path.relpath(value, stage.output_dir))
        return path if _exists(Path(path)) and not (prefer_old and _exists(Path(value))) else value

    if Path(stage.output_dir) == now:
        return stage
    values = moved(stage.model_dump())
    if stage.task and (task := TaskName.parse(stage.task)).folder:
        folder = Path(moved(str(task.folder)))
        values["task"] = str(task._replace(folder=folder)) if task.is_in(folder) else stage.task
    return Stage.model_validate(values)


def _exists(path: Path) -> bool:
    """Whether a file, a pattern's files, or a checkpoint's run is there. The checkpoint may have been rotated out."""
    with suppress(OSError, ValueError):  # a task's argument need not be a path
        return RunFolder.of(path).path.exists() or bool(matching(path))
    return False
