"""Decide what a launch does with the run that is already in a stage's folder: skip, resume, extend or refuse it."""

from collections.abc import Iterator
from enum import Enum

from lowres.errors import LowresError, first_few
from lowres.files.locations import shown
from lowres.plan.plan import Plan
from lowres.run.base_models import config_warnings
from lowres.run.changes import LENGTH_KEYS, saved_record
from lowres.run.checkpoints import latest_state
from lowres.run.moved import stored_stage


class Mode(Enum):
    RESUME = "resume"
    EXTEND = "extend"
    RESTART = "restart"


class DifferentRunError(LowresError):
    """The folder holds a run that this stage cannot go on from."""


def will_train(plan: Plan, mode: Mode) -> bool:
    return (
        mode is Mode.RESTART
        or not plan.run.finished
        or (mode is Mode.EXTEND and plan.goes_on_from(plan.run.read_record()))
    )


def changes(plan: Plan) -> dict[str, str]:
    """Describe each key in which the stage differs from the run in its folder, if that run has saved anything."""
    record = saved_record(plan.run)
    return plan.changes_since(record) if record else {}


def require_same_run(plan: Plan) -> None:
    if found := changes(plan):
        problem = f"{shown(plan.run.path)} holds a run of a different stage:{first_few(list(found.values()))}"
        raise DifferentRunError(problem, key="output_dir", fix=_advice(plan, found))
    if plan.extends_run and plan.run.finished and will_train(plan, Mode.EXTEND) and not latest_state(plan.run):
        raise LowresError(
            f"the run in {shown(plan.run.path)} has no checkpoint, so its optimizer's state is gone",
            key="output_dir",
            fix="to train on with a new optimizer, make it the `init_from` of a stage with another `output_dir`",
        )


def _advice(plan: Plan, found: dict[str, str]) -> str:
    restart = "pass --restart, which sets that run aside, or choose another `output_dir`"
    if not changes(plan.changed(extends_run=True)):
        return f"pass --extend, which trains on with the optimizer's state. To start over, {restart}"
    if plan.extends_run and found.keys() <= LENGTH_KEYS:
        return f"--extend can only make a run longer. To start over, {restart}"
    if found.keys() == {"init_from"}:
        return (
            "to keep this run, point `init_from` at the weights it began from, which --restart and --extend leave in "
            f"their run's `set-aside/N`. To train it from the new ones, launch it by itself and {restart}"
        )
    return restart


def notes_on_earlier_run(plan: Plan, mode: Mode) -> Iterator[str]:
    folder, record, state = shown(plan.run.path), saved_record(plan.run), latest_state(plan.run)
    if record:
        yield from config_warnings(record.contents, plan.record.contents)
    if found := changes(plan):
        flag = "--restart" if changes(plan.changed(extends_run=True)) else "--extend or --restart"
        yield f"{folder} holds a different run, so a launch would need {flag}:{first_few(list(found.values()))}"
    elif not will_train(plan, mode):
        return
    elif state and record and (plan.run.finished or plan.is_longer_than(record)):
        yield f"the run in {folder} goes on from its checkpoint of step {state.progress.step}, to step {plan.steps}"
        if plan.stage.schedule != "constant":
            yield f"the learning rate goes on as in a {plan.stage.schedule} schedule of {plan.steps} steps"
    elif state:
        yield f"the run in {folder} has a checkpoint of step {state.progress.step}, and will resume"
    elif plan.run.metrics.exists():
        yield f"the unfinished run in {folder} has no checkpoint, so training starts at step 1"


def notes_on_skipping(plan: Plan) -> Iterator[str]:
    record = plan.run.read_record()
    yield from config_warnings(record.contents, plan.record.contents)
    yield from plan.data_notes
    if plan.run.initial.finished:
        yield f"it began from step {plan.run.initial.read_record().learnt['step']} of `init_from`"
    if record.stopped_by_patience:
        yield f"it stopped early, with `eval.patience: {record.stopped_by_patience}`; raise it to --extend the run"
    elif (before := stored_stage(plan.run)) and before.eval.patience != plan.stage.eval.patience:
        yield f"it ran with `eval.patience: {before.eval.patience or 'null'}`, and its final weights stay as they are"
