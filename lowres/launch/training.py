"""Train planned stages in turn."""

from collections.abc import Callable
from dataclasses import dataclass

from lowres.config.loading import ProfileFile
from lowres.config.locations import shown
from lowres.config.run_folder import RunFolder
from lowres.config.run_lock import locked
from lowres.errors import ExitCode, LowresError
from lowres.launch.cache_room import cache_shortfall
from lowres.launch.crew import Crew
from lowres.launch.preflight import require_room
from lowres.launch.stages import PlannedStage, without_cache
from lowres.launch.supervisor import supervise
from lowres.launch.task_check import warnings_on_task
from lowres.plan.explain import refusal

# For the workers of a launcher that has just been killed to end.
_SECONDS_FOR_ORPHANS = 5


@dataclass(frozen=True)
class Training:
    source: ProfileFile
    crew: Crew
    rehearse: bool
    say: Callable[[str], None]
    note: Callable[[str], None]

    def train_if_unfinished(self, stage: PlannedStage, *, restart: bool) -> None:
        run = stage.plan.run
        # A finished run may lie where it cannot be locked.
        if restart or not run.finished:
            with locked(run, "launcher"):
                make_way(run, self.note, restart=restart)
                if not run.finished:
                    return self._train_with_or_without_cache(stage)
        return self.say(f"{shown(stage.file.path)} has finished already, in {shown(run.path)}: skipped")

    def _train_with_or_without_cache(self, stage: PlannedStage) -> None:
        # Only now, since earlier stages take room too.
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
            raise refusal(plan, name)
        require_room(plan, self.note)
        for text in warnings_on_task(stage.file, plan):
            self.note(text)
        supervise(plan, self.say, self.crew)
        self.say(f"{name} finished: {shown(plan.run.weights)}")


def make_way(run: RunFolder, note: Callable[[str], None], *, restart: bool) -> None:
    """Call it with the launcher's lock held."""
    with locked(run, "workers", _SECONDS_FOR_ORPHANS):
        if restart and (old := run.set_aside()):
            note(f"the earlier run is now in {shown(old)}")
