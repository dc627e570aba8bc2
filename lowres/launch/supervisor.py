"""See a plan through, starting its workers again with less memory when they run out."""

from collections.abc import Callable

from lowres.config import metrics_log
from lowres.config.checkpoints import latest_state
from lowres.config.locations import shown
from lowres.config.rank_status import Shortage
from lowres.errors import ExitCode, LowresError, first_few
from lowres.launch.crew import Crew
from lowres.plan.plan import Plan

# Enough to halve the largest micro-batch down to one example, and then to checkpoint every layer.
MAX_RESTARTS = 10


def supervise(plan: Plan, say: Callable[[str], None], crew: Crew) -> None:
    crew.wait_for_all(say)
    if latest_state(plan.run) is None:
        plan.run.forget_unsaved()
    restarts = 0
    while shortage := crew.run(plan):
        leaner, how = _leaner(plan, shortage)
        if restarts == MAX_RESTARTS:
            leaner, how = None, f"{MAX_RESTARTS} restarts have not helped"
        say(f"step {shortage.step}: {shortage.described}; {how}")
        event = {"event": "oom", **shortage.model_dump(), "restart": leaner is not None}
        metrics_log.append(plan.run.metrics, metrics_log.as_line(event))
        if leaner is None:
            raise _give_up(plan, shortage, say, crew)
        plan, restarts = leaner, restarts + 1


def _leaner(plan: Plan, shortage: Shortage) -> tuple[Plan | None, str]:
    if shortage.examples > 1 and shortage.answering:
        fewer = {"answers_at_a_time": shortage.micro_batch_size}
        return plan.model_copy(update=fewer), "starting again from the last checkpoint, with fewer answers at a time"
    if shortage.examples > 1:
        budget = plan.budget and plan.budget.model_copy(update={"room_bytes": shortage.room_bytes})
        changes = {"micro_batch_size": shortage.micro_batch_size, "budget": budget}
        return plan.model_copy(update=changes), "starting again from the last checkpoint, with smaller micro-batches"
    if shortage.training and plan.may_checkpoint and plan.gradient_checkpointing < 1:
        whole = {"gradient_checkpointing": 1.0, "selective_checkpointing": False}
        return plan.model_copy(update=whole), "starting again from the last checkpoint, with every layer checkpointed"
    return None, "the profile allows nothing leaner"


def _give_up(plan: Plan, shortage: Shortage, say: Callable[[str], None], crew: Crew) -> LowresError:
    state = latest_state(plan.run)
    # ZeRO's ranks could not save when it happened.
    if plan.zero_stage and shortage.training and shortage.step - 1 > (state.progress.step if state else 0):
        say(f"training up to step {shortage.step - 1} again, to save it")
        crew.run(plan, pause_after=shortage.step - 1)
        state = latest_state(plan.run)
    ways = [
        "free the device of other programs",
        "pass `--set profile.memory=...` with what is really free, so that the planner takes a leaner way",
        "choose a profile with more memory",
        "lower `data.max_seconds` or `data.max_tokens`, with `data.too_long: skip`; for training rows, add --restart",
    ]
    if shortage.training and not plan.may_checkpoint:
        ways.insert(0, "pass `--set profile.gradient_checkpointing=auto`")
    if shortage.answering:
        ways.insert(0, "pass `--set eval.metrics=loss`, which generates no answers")
    if shortage.cause:
        ways.insert(0, "run `lowres doctor --train`, since a badly installed CUDA library gives this error too")
    kept = f"the run is saved at step {state.progress.step}, and the same command resumes it. " if state else ""
    return LowresError(
        f"{shortage.described}:{first_few(shortage.rows)}",
        where=shown(plan.run.path),
        fix=f"{kept}The ways out:{first_few(ways)}",
        exit_code=ExitCode.WRONG_MACHINE,
    )
