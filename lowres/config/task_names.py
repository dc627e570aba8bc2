"""A stage's `task`: `module:Class`, and the folder in which that module was found."""

import re
from pathlib import Path
from typing import NamedTuple

from lowres.errors import LowresError
from lowres.files.locations import absolute, shown


class TaskName(NamedTuple):
    folder: Path | None  # None for an installed module
    module: str
    kind: str

    @classmethod
    def parse(cls, text: str) -> "TaskName":
        match = re.fullmatch(r"(.*/)?(\w[\w.-]*?)(?:\.py)?:(\w+)", text.strip())
        if not match:
            raise LowresError(f"`task` cannot be `{text}`", key="task", fix="write it like `task: my_module:MyTask`")
        return cls(Path(match[1]) if match[1] else None, match[2], match[3])

    def resolve(self, base: Path) -> "TaskName":
        folder = absolute(self.folder or ".", base)
        if self.is_in(folder):
            return self._replace(folder=folder)
        if self.folder:
            path = folder / self.module.replace(".", "/")
            raise LowresError(f"there is no file {shown(path)}.py", key="task", fix="check the path")
        return self

    def is_in(self, folder: Path) -> bool:
        path = folder / self.module.replace(".", "/")
        return absolute(f"{path}.py").is_file() or (path / "__init__.py").is_file()

    @property
    def short(self) -> str:
        return f"{self.module}:{self.kind}"

    def __str__(self) -> str:
        return str(self.folder / self.short) if self.folder else self.short
