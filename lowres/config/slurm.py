"""The schema of a profile's `slurm` section."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from lowres.config.schema import Name, Schema

_SET_BY_LOWRES = (
    "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-tres", "time", "signal", "requeue",
    "no-requeue", "chdir", "wrap",
)  # fmt: skip


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be one line of printable text")
    return text


def seconds_of(time: str) -> int:
    """Parse a Slurm time: minutes, minutes:seconds, hours:minutes:seconds, or days-hours[:minutes[:seconds]]."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time, re.ASCII)
    if not match:
        raise ValueError("write minutes, hours:minutes:seconds, or days-hours")
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(time: str) -> str:
    seconds_of(time)
    return time


def _option_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z-]*", name):
        raise ValueError("write one of sbatch's long options, without its dashes, like `mail-type`")
    if name in _SET_BY_LOWRES:
        raise ValueError("lowres sets this from the profile, with one task on each node; remove the option")
    return name


Text = Annotated[Name, BeforeValidator(_as_text), AfterValidator(_one_line)]


class SlurmSpec(Schema):
    time: Annotated[Text, AfterValidator(_time_limit)] | None = None
    partition: Text | None = None
    account: Text | None = None
    warning_seconds: Annotated[PositiveInt, Field(le=65535)] = 300
    max_requeues: NonNegativeInt = 100
    options: dict[Annotated[str, AfterValidator(_option_name)], Text | None] = Field(default={})

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        # Slurm may send the signal up to a minute early.
        if self.time and 0 < seconds_of(self.time) <= self.warning_seconds + 60:
            raise ValueError("`time` must be over a minute longer than `warning_seconds`")
        return self
