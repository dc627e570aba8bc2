"""`lowres fetch`"""

from lowres.cli.options import Assignments, Stages
from lowres.cli.output import say
from lowres.config.loading import load_stage
from lowres.files.locations import shown
from lowres.launch.fetch import fetch_stage


def fetch(stages: Stages, assignments: Assignments = None) -> None:
    """Download the stages' models and index their data, so that a launch needs no network."""
    for file in [load_stage(path, assignments or ()) for path in stages]:
        fetch_stage(file, say)
        print(f"{shown(file.path)} is ready to launch offline", flush=True)
