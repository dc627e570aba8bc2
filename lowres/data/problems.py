"""Collect and report rows that cannot be used as they are, following the stage's policy for each kind."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from lowres.config.schema import Schema
from lowres.config.stage import DataSpec
from lowres.errors import LowresError, counted, first_few
from lowres.files.locations import shown

# The first two are also the `data` keys that set the policy. Rows of the other kinds are still used.
Kind = Literal[
    "bad_rows", "too_long", "misstated", "spelt_out", "stray_mark", "left_out", "too_short", "cancels", "too_loud"
]
REFUSALS: dict[Kind, str] = {"bad_rows": "unusable", "too_long": "too long"}
_WARNINGS: dict[Kind, str] = {
    "misstated": "the audio is not as long as stated in {rows}; its real length is used",
    "spelt_out": "a special token is spelt out as ordinary text in {rows}; to make it one token, add it to "
    "`model.new_tokens`, unless it ends a turn",
    "stray_mark": "what looks like an audio mark is kept as text in {rows}; to place a clip, write <audio>",
    "left_out": "the LLM's chat template leaves out some of the text of {rows}; `lowres data show` prints what is left",
    "too_short": "the segment is too short for a word in {rows}; if its times are in another unit, set "
    "`data.columns.time_unit`",
    "cancels": "the channels cancel when they are mixed in {rows}; to use only the first, set `data.channel: 0`",
    "too_loud": "the audio is far beyond full scale in {rows}, and is used as it is; scale such files to between "
    "-1 and 1",
}
_SHOWN = 20
_ACTIONS = {"skip": "skipped", "truncate": "truncated"}
_MOVED = (
    "for audio that has moved, set `data.audio_root: FOLDER` if its paths are relative, or "
    "`data.audio_remap: {/old/folder: /new/folder}` if they are absolute"
)
# By a pattern in a row's reason.
_REMEDIES = {
    "no such audio file": _MOVED,
    "data.empty_responses": "to train on empty responses, set `data.empty_responses: keep`",
    "data.allow_commands": "if you trust the manifest's commands, set `data.allow_commands: true`",
    r"starts at (\d{3}|\S+e)": "for times not in seconds, set `data.columns.time_unit` to milliseconds or samples",
}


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
    needs: dict[str, float] = Field(default={})  # for a limit such as `data.max_tokens`, the value that fits every row

    def add(self, problem: Problem) -> None:
        self.counts[problem.kind] = self.counts.get(problem.kind, 0) + 1
        if self.counts[problem.kind] <= _SHOWN:
            self.first.setdefault(problem.kind, []).append(problem)


def raise_needs(needs: dict[str, float], more: Mapping[str, float]) -> None:
    needs |= {key: max(value, needs.get(key, 0)) for key, value in more.items()}


def refusal(
    found: Sequence[Problems], spec: DataSpec, limits: Mapping[str, float], *, can_skip: bool
) -> LowresError | None:
    """Return an error for the kinds of problem that the stage does not allow, or None if there are none.

    `limits` has the largest value that the model allows for each key. Without `can_skip`, no row would be left.
    """
    kinds = [kind for kind in REFUSALS if getattr(spec, kind) == "error" and _count(found, kind)]
    if not kinds:
        return None
    text = "\n".join(f"{_summary(found, kind)}:{_listed(found, kind, _SHOWN)}" for kind in kinds)
    fixes = [_fix_for_long_rows(found, limits) if kind == "too_long" else "fix these rows" for kind in kinds]
    fixes = [fix + f", or set `data.{kind}: skip`" * can_skip for fix, kind in zip(fixes, kinds, strict=True)]
    return LowresError(
        text, fix="; ".join([*fixes, *(fix for words, fix in _REMEDIES.items() if re.search(words, text))])
    )


def _fix_for_long_rows(found: Sequence[Problems], limits: Mapping[str, float]) -> str:
    needs: dict[str, float] = {}
    for problems in found:
        raise_needs(needs, problems.needs)
    if needs and all(value <= limits.get(key, value) for key, value in needs.items()):
        return "set " + " and ".join(f"`{key}: {value:.10g}`" for key, value in sorted(needs.items()))
    return "the model cannot take the longest, so split these rows into segments with `offset` and `duration`"


def problem_notes(found: Sequence[Problems], spec: DataSpec) -> list[str]:
    handled = [
        f"{_summary(found, kind)} and will be {_ACTIONS[policy]} (`data.{kind}: {policy}`):{_listed(found, kind, 5)}"
        for kind in REFUSALS
        if (policy := getattr(spec, kind)) != "error" and _count(found, kind)
    ]
    return handled + [
        f"{text.format(rows=counted(count, 'row'))}:{_listed(found, kind, 3)}"
        for kind, text in _WARNINGS.items()
        if (count := _count(found, kind))
    ]


def _count(found: Sequence[Problems], kind: Kind) -> int:
    return sum(problems.counts.get(kind, 0) for problems in found)


def _summary(found: Sequence[Problems], kind: Kind) -> str:
    count = _count(found, kind)
    return f"{counted(count, 'row')} {'is' if count == 1 else 'are'} {REFUSALS[kind]}"


def _listed(found: Sequence[Problems], kind: Kind, most: int) -> str:
    lines = [str(problem) for problems in found for problem in problems.first.get(kind, ())][:most]
    more = _count(found, kind) - len(lines)
    files = ", ".join(problems.listing for problems in found if kind in problems.counts)
    return first_few([*lines, f"{f'and {more:,} more; ' if more else ''}all are listed in {files}"], most + 1)
