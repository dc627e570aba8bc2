"""Check that a user's task follows the rules of `lowres.Task`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lowres.config.loading import StageFile
from lowres.engines.registry import engine_spec
from lowres.errors import LowresError
from lowres.plan.plan import Plan
from lowres.tasks.user.loading import locating_task_errors

if TYPE_CHECKING:
    from lowres.tasks.user.contract import Violation

# Checking a larger model would delay a launch by minutes.
_MAX_PARAMETERS = 200_000_000


def check_rules(file: StageFile) -> Iterator[tuple[str, "Violation | None"]]:
    from lowres.models.pretrained import silence_transformers
    from lowres.tasks.user.contract import Contract

    silence_transformers()
    with file.document.locating_errors(), locating_task_errors(file.stage):
        yield from Contract(file.stage).check()


def warnings_on_task(file: StageFile, plan: Plan) -> Iterator[str]:
    """Yield a warning for each broken rule. They are not errors: it may be intended, or the task may need a GPU."""
    if not file.stage.task:
        return
    if plan.parameters.total > _MAX_PARAMETERS:
        yield "the task's model is large, so it is not checked now; run `lowres task check` to check it"
        return
    try:
        for _, violation in check_rules(file):
            if violation and (engine_spec(plan).shards_weights or not violation.only_under_zero3):
                yield f"warning: {violation.problem}\n  fix: {violation.fix}"
    except LowresError as error:
        yield f"warning: the task's contract could not be checked on the CPU: {error}"
