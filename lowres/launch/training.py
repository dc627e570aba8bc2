"""Train one planned stage: lock its run folder, check the machine, and supervise the workers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lowres.config.loading import ProfileFile
from lowres.errors import ExitCode, LowresError
from lowres.files.locations import shown
from lowres.launch.cluster.multinode import Cluster
from lowres.launch.earlier_run import Mode, notes_on_skipping, require_same_run, will_train
from lowres.launch.machine.preflight import cache_shortfall, require_resources
from lowres.launch.parents import parent_path
from lowres.launch.planning import PlannedStage, without_cache
from lowres.launch.restarting import ORPHAN_TIMEOUT_SECONDS
from lowres.launch.supervision.supervisor import supervise
from lowres.launch.task_check import warnings_on_task
from lowres.plan.explain import does_not_fit_error
from lowres.run.lock import locked
from lowres.run.saved_model import open_saved


@dataclass(frozen=True)
class Training:
    source: ProfileFile
    cluster: Cluster
    rehearse: bool
    say: Callable[[str], None]
    note: Callable[[str], None]

    def train_if_unfinished(self, stage: PlannedStage) -> None:
        run, mode = stage.plan.run, Mode.EXTEND if stage.plan.extends_run else Mode.RESUME
        if stage.plan.stage.init_from and not stage.parent:  # this launch has just trained it
            parent = open_saved(parent_path(stage.plan.stage.init_from), self.note)
            stage = replace(stage, plan=stage.plan.starting_from(parent), parent=parent)
            with stage.file.document.locating_errors():
                require_same_run(stage.plan)
        # A finished run is not locked, since its folder may be read-only.
        if will_train(stage.plan, mode):
            with locked(run, "launcher"):
                with locked(run, "workers", ORPHAN_TIMEOUT_SECONDS):
                    unfinished = will_train(stage.plan, mode)  # another launch may have finished it meanwhile
                if unfinished:
                    return self._train_with_or_without_cache(stage)
        self.say(f"{shown(stage.file.path)} has finished already, in {shown(run.path)}: skipped")
        for text in notes_on_skipping(stage.plan):
            self.note(text)

    def _train_with_or_without_cache(self, stage: PlannedStage) -> None:
        # Disk space is checked only now, because earlier stages use some too.
        if not (shortfall := cache_shortfall(stage.plan)):
            try:
                return self._train(stage)
            except LowresError as error:
                # Another program may have filled the disk while the clips were encoded.
                if error.exit_code != ExitCode.RUN_FAILED or not (shortfall := cache_shortfall(stage.plan)):
                    raise
        return self._train(without_cache(stage, self.source, shortfall, rehearse=self.rehearse))

    def _train(self, stage: PlannedStage) -> None:
        plan, name = stage.plan, shown(stage.file.path)
        stage.announce(self.say, self.note)
        if plan.fits is False:
            raise does_not_fit_error(plan, name)
        require_resources(plan, self.note)
        for text in warnings_on_task(stage.file, plan):
            self.note(text)
        self.cluster.wait_for_all(self.say)
        keep_initial(stage)
        supervise(plan, self.say, self.cluster.run)
        self.say(f"{name} finished: {shown(plan.run.weights)}")


def keep_initial(stage: PlannedStage) -> None:
    """Copy the weights of `init_from` now, if a running job may replace them before the workers start."""
    from lowres.train.weights import keep_initial_weights

    if stage.parent:
        keep_initial_weights(stage.plan.run, stage.parent)
