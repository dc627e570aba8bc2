"""Train one planned stage: lock its run folder, check the machine, and supervise the workers."""

from collections.abc import Callable
from dataclasses import dataclass

from lowres.config.loading import ProfileFile
from lowres.errors import ExitCode, LowresError
from lowres.files.locations import shown
from lowres.launch.cluster.multinode import Cluster
from lowres.launch.machine.preflight import cache_shortfall, require_resources
from lowres.launch.planning import PlannedStage, without_cache
from lowres.launch.supervision.supervisor import supervise
from lowres.launch.task_check import warnings_on_task
from lowres.plan.explain import does_not_fit_error
from lowres.run.folder import RunFolder
from lowres.run.lock import locked

# How long to wait for the workers of a killed launcher to exit.
_ORPHAN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Training:
    source: ProfileFile
    cluster: Cluster
    rehearse: bool
    say: Callable[[str], None]
    note: Callable[[str], None]

    def train_if_unfinished(self, stage: PlannedStage, *, restart: bool) -> None:
        run = stage.plan.run
        # A finished run is not locked, since its folder may be read-only.
        if restart or not run.finished:
            with locked(run, "launcher"):
                prepare_run_folder(run, self.note, restart=restart)
                if not run.finished:
                    return self._train_with_or_without_cache(stage)
        return self.say(f"{shown(stage.file.path)} has finished already, in {shown(run.path)}: skipped")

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
        supervise(plan, self.say, self.cluster.run)
        self.say(f"{name} finished: {shown(plan.run.weights)}")


def prepare_run_folder(run: RunFolder, note: Callable[[str], None], *, restart: bool) -> None:
    """Wait for old workers to exit, and with `restart` move the earlier run aside. Needs the launcher lock."""
    with locked(run, "workers", _ORPHAN_TIMEOUT_SECONDS):
        if restart and (old := run.set_aside()):
            note(f"the earlier run is now in {shown(old)}")
