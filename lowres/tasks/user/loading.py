"""Import and create the task class that a stage names, and turn mistakes in it into errors for the user."""

import importlib
import importlib.util
import inspect
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from lowres.config.stage import Stage
from lowres.config.task_names import TaskName
from lowres.errors import LowresError, suggest
from lowres.files.locations import shown
from lowres.files.stamps import digest
from lowres.tasks.user.base import Task


def make_task(stage: Stage) -> Task:
    assert stage.task
    name = TaskName.parse(stage.task)
    module = _import_module(name)
    found = {key: cls for key, cls in vars(module).items() if inspect.isclass(cls) and issubclass(cls, Task)}
    found.pop("Task", None)
    if (cls := found.get(name.kind)) is None:
        fix = f"write `class {name.kind}(lowres.Task)`"
        if found and not hasattr(module, name.kind):
            fix = suggest(name.kind, found)
        raise LowresError(f"`{name.module}` has no Task called `{name.kind}`", key="task", fix=fix)
    if missing := sorted(cls.__abstractmethods__):
        raise LowresError(f"`{name.kind}` lacks {', '.join(missing)}", key="task", fix="see docs/tasks.md for each")
    return cls(**_arguments(cls, stage.task_args))


@contextmanager
def locating_task_errors(stage: Stage) -> Iterator[None]:
    """Report an exception that passed through the task's own code as an error at that file and line."""
    try:
        yield
    except LowresError:
        raise
    except Exception as error:
        if not stage.task:
            raise
        name = TaskName.parse(stage.task)
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        in_task = [(Path(file), line) for file, line in places if _is_task_file(name, Path(file))]
        if not in_task:
            raise
        where = f"{shown(in_task[-1][0])}:{in_task[-1][1]}"
        problem = ", ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        raise LowresError(problem, where=where, fix="fix the task's code") from error


def source_files(stage: Stage) -> list[Path]:
    """List the Python files of the stage's task, if it has one: those beside its module, and those of its package."""
    if not stage.task:
        return []
    name = TaskName.parse(stage.task)
    top = name.module.partition(".")[0]
    if name.folder:
        return [*name.folder.glob("*.py"), *(name.folder / top).rglob("*.py")]
    if not (spec := importlib.util.find_spec(top)):
        return []
    package = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
    return package or [Path(spec.origin or "")]


def _is_task_file(name: TaskName, file: Path) -> bool:
    top = name.module.partition(".")[0]
    return file.parent == name.folder or top in (file.stem, *file.parent.parts[-name.module.count(".") - 1 :])


def _import_module(name: TaskName) -> ModuleType:
    if name.folder and str(name.folder) not in sys.path:
        sys.path.append(str(name.folder))  # last, so that a file in that folder cannot shadow a library
    file = name.folder and name.folder / f"{name.module}.py"
    if file and file.is_file():
        # The module gets a unique name: two stages may each have a `task.py`, and a library may have that name.
        alias = f"{name.module}_{digest([str(file)])[:8]}"
        if alias not in sys.modules:
            spec = importlib.util.spec_from_file_location(alias, file)
            assert spec
            assert spec.loader
            sys.modules[alias] = module = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[alias]
                raise
        return sys.modules[alias]
    try:
        return importlib.import_module(name.module)
    except ModuleNotFoundError as error:
        if not f"{name.module}.".startswith(f"{error.name}."):
            raise
        fix = f"put {name.module.replace('.', '/')}.py beside the stage file, or install its package"
        raise LowresError(f"there is no module `{name.module}`", key="task", fix=fix) from error


def _arguments(cls: type[Task], given: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(cls, eval_str=True).parameters.values()
    except NameError:  # an annotation that is imported only for a type checker
        parameters = inspect.signature(cls).parameters.values()
    named = {it.name: it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}
    takes_any = any(it.kind == it.VAR_KEYWORD for it in parameters)
    for key in given:
        if key not in named and not takes_any:
            fix = suggest(key, named) if named else "remove it; the task takes no arguments"
            raise LowresError(f"`{cls.__name__}` has no argument `{key}`", key=f"task_args.{key}", fix=fix)
    for key, parameter in named.items():
        if key not in given and parameter.default is parameter.empty:
            raise LowresError(f"`task_args.{key}` is missing", key="task", fix="add it; it has no default")
    return {
        key: _validate_argument(key, value, named[key].annotation) if key in named else value
        for key, value in given.items()
    }


def _validate_argument(key: str, value: Any, annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        with suppress(PydanticUserError):  # a type that pydantic does not know
            # Validating as JSON accepts text for a Path and a list for a tuple, but still rejects `true` for a number.
            return TypeAdapter(annotation).validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input should", "it must")
        raise LowresError(f"`task_args.{key}` cannot be `{value}`: {rule}", key=f"task_args.{key}") from error
    return value
