"""The status that each worker reports to its launcher, through its own file in a temporary folder."""

from pathlib import Path
from typing import Literal

from lowres.config.schema import Schema
from lowres.errors import counted
from lowres.files.atomic import atomic_write

FOLDER_VARIABLE = "LOWRES_STATUS_FOLDER"
LAUNCHER_VARIABLE = "LOWRES_LAUNCHER_PID"
PAUSE_VARIABLE = "LOWRES_PAUSE_AFTER"


class OomReport(Schema):
    """A micro-batch ran out of memory, and its worker could not recover by itself."""

    step: int  # 0 in the probe
    training: bool
    answering: bool = False  # it was generating answers for evaluation
    examples: int
    rows: list[str]
    # Lower limits, under which this micro-batch would be split.
    micro_batch_size: int
    room_bytes: int | None
    cause: str = ""  # the error, if it came from cuBLAS, cuDNN or the driver, and not from torch's allocator

    @property
    def summary(self) -> str:
        return f"out of memory on {counted(self.examples, 'example')}" + f" ({self.cause})" * bool(self.cause)


class RankStatus(Schema):
    rank: int
    pid: int
    time: float
    # Progress is regular only in "working", so only then can the launcher detect a hang.
    state: Literal["starting", "working", "finishing", "done", "stopped", "failed"] = "starting"
    beats: int = 0  # heartbeats, counted only at points that every rank passes
    step: int = 0
    message: str = ""
    exit_code: int = 0
    oom: OomReport | None = None

    @property
    def ended(self) -> bool:
        return self.state in ("done", "stopped", "failed")

    def write(self, folder: Path) -> None:
        with atomic_write(folder / f"{self.rank}.json") as partial:
            partial.write_text(self.model_dump_json(), encoding="utf-8")


def read_statuses(folder: Path) -> list[RankStatus]:
    return [RankStatus.model_validate_json(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
