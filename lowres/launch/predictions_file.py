"""Choose and check the files in which answers are saved."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from lowres.config.stage import DataSpec, Stage
from lowres.errors import LowresError
from lowres.files.locations import absolute, matching, shown
from lowres.launch.evaluated_stage import Evaluated
from lowres.run.own_files import is_log


def predictions_file(evaluated: Evaluated, data: DataSpec, answers: Path) -> Path:
    """Name a file after the data. It only ever replaces answers to the same files."""
    kind = "" if evaluated.step is None else f".step-{evaluated.step}"
    kind = ".held-out" * bool(data.eval_fraction) + kind
    paths = (evaluated.predictions / f"{name}{kind}.jsonl" for name in _names(Path(data.sources("eval")[0].path)))
    wanted = _data_files(answers)
    return next(
        path
        for path in paths
        if not re.fullmatch(r"step-\d+", path.stem)  # these are training's
        and (not path.exists() or (is_log(path) and _data_files(path) == wanted))
    )


def require_not_data(path: Path, flag: str, stages: Iterable[Stage | None], inputs: Iterable[Path] = ()) -> None:
    """Refuse to save answers over one of the `inputs`, or over a manifest of these stages."""
    sources = (it for stage in stages if stage for split in stage.data.splits for it in stage.data.sources(split))
    data = {file for it in sources for file in matching(Path(it.path)) or [Path(it.path)]}
    if absolute(path) in data.union(map(absolute, inputs)):
        problem = "the answers would overwrite this data"
        raise LowresError(problem, where=shown(absolute(path)), fix=f"give {flag} another file")


def _names(data: Path) -> Iterator[str]:
    name = Path(data.name.removesuffix(".gz")).stem.replace("*", "")[:100] or "data"
    yield name
    yield f"{data.parent.name[:100]}-{name}"
    yield from (f"{name}-{number}" for number in count(2))


def _data_files(answers: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError), answers.open("rb") as lines:
        return {json.loads(line)["file"] for line in lines}
    return set()
