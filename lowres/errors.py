"""The error that users see, with its problem, place and fix, and helpers for writing messages."""

import difflib
from collections.abc import Iterable, Sequence
from enum import IntEnum


class ExitCode(IntEnum):
    RUN_FAILED = 1
    BAD_INPUT = 2
    WRONG_MACHINE = 3


class LowresError(Exception):
    """An error for the user. Code that does not know the file and line gives `key`, the YAML key at fault."""

    def __init__(
        self,
        problem: str,
        *,
        where: str | None = None,
        fix: str | None = None,
        key: str | None = None,
        exit_code: int = ExitCode.BAD_INPUT,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.where = where
        self.fix = fix
        self.key = key
        self.exit_code = exit_code

    def __str__(self) -> str:
        text = f"{self.where}: {self.problem}" if self.where else self.problem
        return f"{text}\n  fix: {self.fix}" if self.fix else text


def did_you_mean(word: object, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f"did you mean `{by_lower_case[close[0]]}`?" if close else None


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a fix for an unknown name: the closest known name, if one is close, and then all known names."""
    names = list(known)
    guess = did_you_mean(word, names)
    return f"{guess} The choices are {', '.join(names)}" if guess else f"use one of {', '.join(names)}"


def first_few(items: Sequence[str], limit: int = 5) -> str:
    """Format the first `limit` items as an indented list, for the end of a message."""
    lines = [*items[:limit], f"and {len(items) - limit:,} more"] if len(items) > limit else items
    return "".join(f"\n    {line}" for line in lines)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
