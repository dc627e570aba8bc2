"""Collect and report rows that cannot be used as they are, following the stage's policy for each kind."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import shown

# The first two are also the `data` keys that set the policy. Rows of the other kinds are still used:
# a "misstated" one has a wrong duration, and a "spelt_out" one has a special token in its text.
Kind = Literal["bad_rows", "too_long", "misstated", "spelt_out"]
_SHOWN = 20
_LABELS: dict[Kind, str] = {"bad_rows": "unusable", "too_long": "too long"}
_FIXES: dict[Kind, str] = {
    "bad_rows": "fix these rows, or set `data.bad_rows: skip`",
    "too_long": "raise `data.max_seconds` or `data.max_tokens`, or set `data.too_long` to skip or truncate",
}
_ACTIONS = {"skip": "skipped", "truncate": "truncated"}


class Problem(NamedTuple):
    file: str
    row: int
    reason: str
    kind: Kind = "bad_rows"

    def __str__(self) -> str:
        return f"{shown(Path(self.file))}:{self.row}: {self.reason}"


class Problems(Schema):
    """The problems of one manifest: how many there are of each kind, and the first few."""

    listing: str  # the file that has them all, as JSON lines
    counts: dict[Kind, int] = Field(default={})
    first: dict[Kind, list[Problem]] = Field(default={})

    def add(self, problem: Problem) -> None:
        self.counts[problem.kind] = self.counts.get(problem.kind, 0) + 1
        if self.counts[problem.kind] <= _SHOWN:
            self.first.setdefault(problem.kind, []).append(problem)


def refusal(found: Sequence[Problems], spec: DataSpec, fixes: Mapping[Kind, str]) -> LowresError | None:
    """Return an error for the kinds of problem that the stage does not allow, or None if there are none."""
    kinds = [kind for kind in _LABELS if getattr(spec, kind) == "error" and _count(found, kind)]
    if not kinds:
        return None
    text = "\n".join(f"{_summary(found, kind)}:{_listed(found, kind, _SHOWN)}" for kind in kinds)
    missing = "no such audio file" in text
    moved = ". For audio that has moved, set `data.audio_root` or `data.audio_remap`" if missing else ""
    return LowresError(text, fix="; ".join(fixes.get(kind, _FIXES[kind]) for kind in kinds) + moved)


def problem_notes(found: Sequence[Problems], spec: DataSpec) -> list[str]:
    notes = [
        f"{_summary(found, kind)} and will be {_ACTIONS[policy]} (`data.{kind}: {policy}`):{_listed(found, kind, 5)}"
        for kind in _LABELS
        if (policy := getattr(spec, kind)) != "error" and _count(found, kind)
    ]
    if count := _count(found, "misstated"):
        rows = _listed(found, "misstated", 3)
        notes.append(f"the audio is not as long as stated in {counted(count, 'row')}; its real length is used:{rows}")
    if count := _count(found, "spelt_out"):
        notes.append(
            f"a special token is spelt out as ordinary text in {counted(count, 'row')}; to make it one token, add it "
            f"to `model.new_tokens`, unless it ends a turn:{_listed(found, 'spelt_out', 3)}"
        )
    return notes


def _count(found: Sequence[Problems], kind: Kind) -> int:
    return sum(problems.counts.get(kind, 0) for problems in found)


def _summary(found: Sequence[Problems], kind: Kind) -> str:
    count = _count(found, kind)
    return f"{counted(count, 'row')} {'is' if count == 1 else 'are'} {_LABELS[kind]}"


def _listed(found: Sequence[Problems], kind: Kind, most: int) -> str:
    lines = [str(problem) for problems in found for problem in problems.first.get(kind, ())][:most]
    more = _count(found, kind) - len(lines)
    files = ", ".join(problems.listing for problems in found if kind in problems.counts)
    return first_few([*lines, f"{f'and {more:,} more; ' if more else ''}all are listed in {files}"], most + 1)
