"""Launches of the task in `mishaps`, into one run folder."""

from lowres.run.checkpoints import newest_first
from lowres.run.folder import RunFolder
from tests.support.mishaps import line_stage
from tests.support.project import log_lines, set_flags
from tests.support.running import Running

ENGINES = {
    "one": {},
    "ddp": {"devices": 2},
    "zero2": {"devices": 2, "zero_stage": 2},
    "zero3": {"devices": 2, "zero_stage": 3},
}


class Launches:
    def __init__(self, project):
        self.project, self.run = project, RunFolder(project.folder / "runs" / "stage")

    def arguments(self, engine="one", stage=None, flags=(), **settings):
        settings = set_flags(**{"optimizer": "sgd"} | ENGINES[engine] | settings)
        return ["launch", "--profile", "cpu", line_stage(self.project, **stage or {}), *settings, *flags]

    def __call__(self, variables=None, *arguments, code=0, **options):
        return self.project.lowres(*self.arguments(*arguments, **options), code=code, variables=variables).stderr

    def in_background(self, variables, *arguments, through=None):
        return Running(self.project.folder, ["-m", "lowres", *self.arguments(*arguments)], through, **variables)

    def saved(self):
        return [checkpoint.step for checkpoint in newest_first(self.run)]

    def events(self, name, key="step"):
        return [line[key] for line in log_lines(self.run.path, name)]
