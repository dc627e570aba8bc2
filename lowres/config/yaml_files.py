"""Read YAML 1.2 into a Document."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from lowres.config.document import Document, Key, Origin
from lowres.errors import LowresError
from lowres.files.locations import shown
from lowres.files.text import numbered_lines

MAX_CHARACTERS = 100_000
# Counted with aliases expanded, so that a few nested ones cannot fill the memory.
MAX_VALUES = 10_000
MAX_DEPTH = 20


def read_yaml(path: Path) -> Document:
    name = shown(path)
    text = ""
    for _, line in numbered_lines(path):
        text += line
        if len(text) > MAX_CHARACTERS:
            raise LowresError(
                f"over {MAX_CHARACTERS:,} characters is too long for a stage or a profile",
                where=name,
                fix="check that this is the file you meant",
            )
    try:
        values, lines = parse_yaml(text)
    except YAMLError as error:
        raise _syntax_error(error, name, text) from error
    if not isinstance(values, dict):
        problem = "the file is empty" if values is None else "the file holds no `key: value` lines"
        raise LowresError(problem, where=f"{name}:1", fix="write one `key: value` a line, with a space after the colon")
    origins = {key: Origin(f"{name}:{line}", path.parent) for key, line in lines.items()}
    return Document(values, origins)


def parse_yaml(text: str) -> tuple[Any, dict[Key, int]]:
    """Return the parsed value, and the line number of each key and list item in it."""
    try:
        lines: dict[Key, int] = {}
        for count, (key, line) in enumerate(_lines(YAML(typ="safe", pure=True).compose(text), (), 1)):
            if count > MAX_VALUES:
                raise YAMLError(f"it holds over {MAX_VALUES:,} values once its aliases are expanded")
            lines[key] = line
        return _expand_aliases(YAML(typ="safe", pure=True).load(text)), lines
    except RecursionError as error:
        raise YAMLError(f"it nests more than {MAX_DEPTH} levels deep") from error
    except (ValueError, TypeError, KeyError) as error:  # a value that looks like a date or number, but is invalid
        raise YAMLError(str(error)) from error


def _lines(node: Node | None, key: Key, line: int) -> Iterator[tuple[Key, int]]:
    if len(key) > MAX_DEPTH:
        raise RecursionError
    yield key, line
    if isinstance(node, MappingNode):
        for name, value in node.value:
            yield from _lines(value, (*key, str(name.value)), name.start_mark.line + 1)
    elif isinstance(node, SequenceNode):
        for position, item in enumerate(node.value):
            yield from _lines(item, (*key, position), item.start_mark.line + 1)


def _expand_aliases(value: Any) -> Any:
    """Return a copy in which aliases are separate values and keys are text."""
    if isinstance(value, dict):
        return {str(name): _expand_aliases(item) for name, item in value.items()}
    return [_expand_aliases(item) for item in value] if isinstance(value, list) else value


def _syntax_error(error: YAMLError, name: str, text: str) -> LowresError:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return LowresError(f"not valid YAML: {str(error).splitlines()[0]}", where=name, fix="fix or simplify the file")
    mark = error.problem_mark
    if isinstance(error, DuplicateKeyError):
        return LowresError(str(error.problem), where=f"{name}:{mark.line + 1}", fix="keep one of the two")
    # An open quote or bracket is only noticed further down; report the line where it was opened.
    if error.context_mark is not None and re.search("flow (seq|map)|quoted|simple key", error.context or ""):
        mark = error.context_mark
    line = (text.split("\n") + [""])[mark.line]  # noqa: RUF005
    if "\t" in line:
        fix = "indent with spaces, not tabs"
    elif line.startswith("```"):
        fix = "remove the Markdown fence"
    elif ":\xa0" in text:
        fix = "replace the no-break space after a colon, which a web page left, with a plain one"
    elif "escape" in str(error.problem):
        fix = "put text with backslashes in single quotes"
    else:
        fix = "check the indentation, close every quote and bracket, and quote text that holds `: `"
    return LowresError(f"not valid YAML: {error.problem}", where=f"{name}:{mark.line + 1}", fix=fix)
