"""Run a plan to its end. When the workers run out of memory, restart them with a plan that needs less."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lowres.data.long_recordings import decode_long_recordings
from lowres.engines.registry import engine_spec
from lowres.errors import ExitCode, LowresError, first_few
from lowres.files.locations import shown
from lowres.launch.supervision.watchdog import run_on_this_node
from lowres.plan.plan import Plan
from lowres.run import metrics_log
from lowres.run.checkpoints import latest_state
from lowres.run.own_files import remove_unsaved_logs
from lowres.run.rank_status import OomReport

# Enough to halve the largest micro-batch down to one example, and then to checkpoint every layer.
MAX_RESTARTS = 10
# Runs a plan's workers up to the given step, or to the end if that is 0.
RunPlan = Callable[[Plan, int], OomReport | None]


def supervise(plan: Plan, say: Callable[[str], None], run: RunPlan = run_on_this_node) -> None:
    if latest_state(plan.run) is None:
        remove_unsaved_logs(plan.run)
    decode_long_recordings([Path(data.index) for data in (plan.train_data, plan.eval_data) if data], say)
    restarts = 0
    while oom := run(plan, 0):
        smaller, how = _reduce_memory(plan, oom)
        if restarts == MAX_RESTARTS:
            smaller, how = None, f"{MAX_RESTARTS} restarts have not helped"
        say(f"step {oom.step}: {oom.summary}; {how}")
        event = {"event": "oom", **oom.model_dump(), "restart": smaller is not None}
        with suppress(OSError):  # a full disk must not end the run
            metrics_log.append(plan.run.metrics, metrics_log.as_line(event))
        if smaller is None:
            raise _final_oom_error(plan, oom, say, run)
        plan, restarts = smaller, restarts + 1


def _reduce_memory(plan: Plan, oom: OomReport) -> tuple[Plan | None, str]:
    """Return a plan that needs less memory, or None if there is none, and a message that says what changed."""
    again = "starting again from the last checkpoint, with"
    if oom.examples > 1 and oom.answering:
        return plan.changed(answers_at_a_time=oom.micro_batch_size), f"{again} fewer answers at a time"
    if oom.examples > 1:
        budget = plan.budget and plan.budget.changed(room_bytes=oom.room_bytes)
        return plan.changed(micro_batch_size=oom.micro_batch_size, budget=budget), f"{again} smaller micro-batches"
    if oom.training and plan.may_checkpoint and plan.gradient_checkpointing < 1:
        smaller = plan.changed(gradient_checkpointing=1.0, selective_checkpointing=False)
        return smaller, f"{again} every layer checkpointed"
    return None, "the profile allows no setting that needs less memory"


def _final_oom_error(plan: Plan, oom: OomReport, say: Callable[[str], None], run: RunPlan) -> LowresError:
    """Save the steps before the OOM if they are not saved yet, and return the error that ends the launch."""
    state = latest_state(plan.run)
    # Under ZeRO, the ranks could not save a checkpoint at the OOM.
    if engine_spec(plan).lockstep and oom.training and oom.step - 1 > (state.progress.step if state else 0):
        say(f"training up to step {oom.step - 1} again, to save it")
        run(plan, oom.step - 1)
        state = latest_state(plan.run)
    fixes = [
        "stop other programs that use the device",
        "pass `--set profile.memory=...` with what is really free, so that the planner uses less",
        "choose a profile with more memory",
        "lower `data.max_seconds` or `data.max_tokens`, with `data.too_long: skip`; for training rows, add --restart",
    ]
    if oom.training and not plan.may_checkpoint:
        fixes.insert(0, "pass `--set profile.gradient_checkpointing=auto`")
    if oom.answering:
        fixes.insert(0, "pass `--set eval.metrics=loss`, which generates no answers")
    if oom.cause:
        fixes.insert(0, "run `lowres doctor --train`, since a badly installed CUDA library gives this error too")
    kept = f"the run is saved at step {state.progress.step}, and the same command resumes it. " if state else ""
    return LowresError(
        f"{oom.summary}:{first_few(oom.rows)}",
        where=shown(plan.run.path),
        fix=f"{kept}Try one of these:{first_few(fixes)}",
        exit_code=ExitCode.WRONG_MACHINE,
    )
