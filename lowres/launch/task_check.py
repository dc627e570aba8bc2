"""Hold a user's task to its contract."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowres.config.loading import StageFile
from lowres.engines.registry import engine_spec
from lowres.errors import LowresError
from lowres.plan.plan import Plan
from lowres.tasks.user.loading import locating_task_errors

if TYPE_CHECKING:
    from lowres.tasks.user.contract import Violation

# A larger model would hold a launch up for minutes.
_MOST_PARAMETERS = 200_000_000


def checked_rules(file: StageFile) -> Iterator[tuple[str, "Violation | None"]]:
    from lowres.models.pretrained import silence_transformers
    from lowres.tasks.user.contract import Contract

    silence_transformers()
    with file.document.locating_errors(), locating_task_errors(file.stage):
        yield from Contract(file.stage).check()


def warnings_on_task(file: StageFile, plan: Plan) -> Iterator[str]:
    """Before a launch, which goes on: a breach may be meant, and a task may need a GPU."""
    if not file.stage.task:
        return
    if plan.parameters.total > _MOST_PARAMETERS:
        yield "the task's model is large, so its contract is left to `lowres task check`"
        return
    try:
        for _, violation in checked_rules(file):
            if violation and (engine_spec(plan).shards_weights or not violation.only_under_zero3):
                yield f"warning: {violation.problem}\n  fix: {violation.fix}"
    except LowresError as error:
        yield f"warning: the task's contract could not be checked on the CPU: {error}"
