"""Cache the plans of dry runs, so that a repeated one need not import torch. A real launch always plans again."""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from lowres.config.loading import ProfileFile, known_profiles
from lowres.config.stage import Stage
from lowres.data.audio_folders import audio_files
from lowres.data.augmentation import NOISE_KEY
from lowres.data.indexing import is_current
from lowres.data.sources import files_of, manifests_in
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.hub_cache import model_files
from lowres.files.stamps import digest, stamps
from lowres.plan.plan import Plan
from lowres.run.folder import ModelRecord
from lowres.run.lineage import StageOutput

_LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "soundfile")


class CachedPlan:
    def __init__(
        self,
        stage: Stage,
        source: ProfileFile,
        parent: StageOutput | None,
        earlier: ModelRecord | None,
        flags: list[object],
        *,
        no_data: bool,
    ) -> None:
        sources = [] if no_data else [*stage.data.sources("train"), *stage.data.sources("eval")]
        noise = None if no_data else stage.data.augment.noise
        package = Path(__file__).parents[1]
        self._models = list(stage.model.sources.values())
        self._inputs = digest(
            [
                stage.model_dump(exclude_unset=True),
                [source.name, source.profile.model_dump(), flags, no_data],
                source.profile.changed(device="cpu", memory="auto", host_memory="auto").memory_bytes,
                parent and [parent.record.model_dump(), parent.shapes],
                earlier and earlier.model_dump(),
                [version(library) for library in _LIBRARIES],
                *stamps([*sorted(package.rglob("*.py")), *sorted(package.rglob("*.csv")), *known_profiles().values()]),
                *stamps(path for source in sources for each in manifests_in(source) for path in files_of(each)),
                *stamps(audio_files(Path(noise.path), NOISE_KEY)[0] if noise else ()),
            ]
        )

    def read(self) -> tuple[Plan, StageOutput] | None:
        try:
            stored = json.loads(self._path().read_bytes())
            plan = Plan.model_validate(stored["plan"])
            shapes = {name: tuple(shape) for name, shape in stored["shapes"].items()}
        except (OSError, ValueError, KeyError, TypeError):
            return None
        indexed = all(is_current(Path(data.index)) for data in (plan.train_data, plan.eval_data) if data)
        return (plan, StageOutput(plan.record, shapes)) if indexed else None

    def write(self, plan: Plan, outcome: StageOutput) -> None:
        # If this fails, the next dry run is only slower.
        with suppress(LowresError), cache_file(self._path()) as file:
            file.write(json.dumps({"plan": plan.model_dump(), "shapes": outcome.shapes}).encode())

    def _path(self) -> Path:
        # The path is computed each time, because planning may have downloaded the models' files.
        files = (file for name in self._models for file in model_files(name))
        return locations.cache() / "dry-runs" / f"{digest([self._inputs, *stamps(files)])}.json"
