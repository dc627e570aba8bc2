"""Write, move and remove a run folder's files. Those that lowres did not make are never touched."""

import json
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from lowres.errors import LowresError, first_few
from lowres.files.atomic import atomic_write, write_errors
from lowres.files.locations import shown
from lowres.run.checkpoints import latest_state, newest_first
from lowres.run.folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE, RECORD_FILE, RunFolder

_END_OF_A_LOG_LINE = re.compile(rb'"format_version": \d+}\s*$')
_LONGEST_LINE = 2**24


def is_log(path: Path) -> bool:
    """Whether this is a file of JSON lines that lowres wrote. An empty file counts, since it has nothing to lose."""
    with suppress(OSError), path.open("rb") as file:
        line = file.readline(_LONGEST_LINE)
        return not line or bool(_END_OF_A_LOG_LINE.search(line[-100:]))
    return False


def _has_keys(path: Path, *keys: str) -> bool:
    with suppress(OSError, ValueError, TypeError):
        values = json.loads(path.read_bytes())
        return all(key in values for key in ("format_version", *keys))
    return False


def _holds_a_run(run: RunFolder) -> bool:
    has_final = _has_keys(run.final / RECORD_FILE, "learnt")
    return has_final or _has_keys(run.path / PLAN_FILE, "stage", "record") or latest_state(run) is not None


def _configs(run: RunFolder) -> dict[Path, bool]:
    is_run, uses_deepspeed = _holds_a_run(run), False
    with suppress(OSError):
        uses_deepspeed = DEEPSPEED_FILE.encode() in (run.path / ACCELERATE_FILE).read_bytes()
    made = {DEEPSPEED_FILE: is_run and uses_deepspeed, ACCELERATE_FILE: is_run, PLAN_FILE: is_run}
    return {run.path / name: by_lowres for name, by_lowres in made.items() if (run.path / name).exists()}


def _logs(run: RunFolder) -> dict[Path, bool]:
    answers = [it for it in run.predictions(0).parent.glob("step-*") if re.fullmatch(r"step-\d+\.jsonl", it.name)]
    return {path: is_log(path) for path in (run.metrics, run.skipped, *answers) if path.exists()}


def _state(run: RunFolder) -> dict[Path, bool]:
    """The checkpoints come oldest first, so that moving them in order never makes an old one the newest."""
    checkpoints = [run.checkpoints / "partial", *(it.path for it in reversed(newest_first(run)))]
    paths = [*checkpoints, run.best.final, run.initial.final, run.recordings]
    return dict.fromkeys(filter(Path.exists, paths), _holds_a_run(run))


def _all(run: RunFolder) -> dict[Path, bool]:
    """Map each existing path that a launch may write to whether lowres made it.

    They are in the order in which to move them: a kill on the way must leave a folder that is still known as a run,
    and a finished one still finished.
    """
    return _logs(run) | _state(run) | _configs(run) | ({run.final: _holds_a_run(run)} if run.finished else {})


def _made(found: Mapping[Path, bool]) -> list[Path]:
    return [path for path, by_lowres in found.items() if by_lowres]


def _refuse_others(run: RunFolder, found: Mapping[Path, bool], configs: Collection[str], fix: str) -> None:
    unused = {run.path / name for name in (DEEPSPEED_FILE,) if name not in configs}
    if others := [shown(path) for path, by_lowres in found.items() if not by_lowres and path not in unused]:
        problem = f"lowres did not make these files, and would write over them:{first_few(others)}"
        raise LowresError(problem, where=shown(run.path), fix=fix)


def require_no_clash(run: RunFolder, configs: Collection[str]) -> None:
    """Refuse a folder in which a launch with these config files would write over the user's files."""
    _refuse_others(run, _all(run), configs, "move them, or choose another `output_dir`")


def write_configs(run: RunFolder, files: Mapping[str, str]) -> None:
    """Replace the folder's generated configs."""
    found = _configs(run)
    _refuse_others(run, found, files, "move them, or choose another folder")
    with write_errors(run.path, "choose a writable folder with free space"):
        run.path.mkdir(parents=True, exist_ok=True)
        for path in _made(found):
            if path.name not in files:
                path.unlink()
        for name, text in files.items():
            with atomic_write(run.path / name) as partial:
                partial.write_text(text, encoding="utf-8")


def remove_unsaved_logs(run: RunFolder) -> None:
    """Remove the logs and the best weights of a run that saved no checkpoint."""
    if _state(run).get(run.best.final):
        shutil.rmtree(run.best.final)
    for path in _made(_logs(run)):
        path.unlink()


def set_aside(run: RunFolder) -> Path | None:
    """Move the run, if there is one, into `set-aside/N`, and return that folder. The user's files stay."""
    if not _made(_logs(run) | _state(run)) and not run.finished:
        return None
    evaluations = [*_answers(run), *_answers(run.best)]
    extras = [*run.tensorboard.glob("events.out.tfevents.*"), *run.checkpoints.glob("step-*.damaged*")]
    return _move_aside(run, dict.fromkeys([*evaluations, *extras * _holds_a_run(run), *_made(_all(run))]))


def set_final_aside(run: RunFolder) -> Path:
    """Move the final weights, and what `lowres eval` saved of them, into `set-aside/N`. The run is then unfinished."""
    return _move_aside(run, [*(path for path in _answers(run) if "step-" not in path.name), run.final])


def set_best_aside(run: RunFolder) -> Path:
    return _move_aside(run, [*_answers(run.best), run.best.final]) / run.best.path.name


def _answers(run: RunFolder) -> list[Path]:
    return list(filter(is_log, run.predictions(0).parent.glob("*.jsonl")))


def _move_aside(run: RunFolder, paths: Iterable[Path]) -> Path:
    target = next(path for number in count(1) if not (path := run.set_aside / str(number)).exists())
    with write_errors(target, "make room on that disk"):
        target.mkdir(parents=True)
        for path in paths:
            (moved := target / path.relative_to(run.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)
            with suppress(OSError):  # the folder still holds something
                for folder in path.relative_to(run.path).parents[:-1]:
                    (run.path / folder).rmdir()
    return target
