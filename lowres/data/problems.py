"""Rows that cannot be used as they are, and what the stage says to do about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from lowres.config.locations import shown
from lowres.config.stage import DataSpec
from lowres.errors import LowresError, counted, first_few


class Kind(Enum):
    BAD = "bad_rows"
    TOO_LONG = "too_long"


@dataclass(frozen=True)
class Problem:
    file: Path
    row: int
    reason: str
    kind: Kind = Kind.BAD

    def __str__(self) -> str:
        return f"{shown(self.file)}:{self.row}: {self.reason}"


_WORDS = {Kind.BAD: "unusable", Kind.TOO_LONG: "too long"}
_FIXES = {
    Kind.BAD: "mend these rows, or set `data.bad_rows: skip`",
    Kind.TOO_LONG: "raise `data.max_seconds` or `data.max_tokens`, or set `data.too_long` to skip or truncate",
}
_DONE = {"skip": "skipped", "truncate": "truncated"}


def judge(problems: Sequence[Problem], spec: DataSpec) -> list[str]:
    """Raise for the kinds that the stage does not allow, and return a note for each of the others."""
    notes = []
    for kind in Kind:
        found = sorted((problem for problem in problems if problem.kind is kind), key=lambda problem: problem.row)
        if not found:
            continue
        summary = f"{counted(len(found), 'row')} {'is' if len(found) == 1 else 'are'} {_WORDS[kind]}"
        lines = [str(problem) for problem in found]
        policy = getattr(spec, kind.value)
        if policy == "error":
            raise LowresError(f"{summary}:{first_few(lines, 20)}", where=shown(found[0].file), fix=_FIXES[kind])
        notes.append(f"{summary} and will be {_DONE[policy]} (`data.{kind.value}: {policy}`):{first_few(lines)}")
    return notes
