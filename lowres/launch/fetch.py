"""Download everything that stages need, so that they can launch offline."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lowres.config.loading import StageFile
from lowres.config.settings import Settings
from lowres.config.stage import Stage
from lowres.data.hub import download_data
from lowres.errors import counted
from lowres.files.hub_cache import OFFLINE_VARIABLE, at_commit, is_fetched, record_fetch
from lowres.files.locations import is_on_hub
from lowres.run.base_models import recorded_commit
from lowres.run.changes import saved_record
from lowres.run.folder import RunFolder
from lowres.tasks.user.loading import locating_task_errors


def fetch_stage(file: StageFile, say: Callable[[str], None]) -> None:
    import torch

    from lowres.models.pretrained import silence_transformers, source_of
    from lowres.tasks.registry import open_task

    silence_transformers()
    stage = file.stage
    with file.document.locating_errors(), locating_task_errors(stage):
        # A run that has begun, and a stage that starts from one, keep to that run's commits.
        folders = [RunFolder.of(Path(path)) for path in (stage.output_dir, stage.init_from) if path]
        records = list(map(saved_record, folders))
        for key, name in stage.model.sources.items():
            if name in _downloads(stage):
                commit = recorded_commit(key, name, records)
                say(f"fetching {(wanted := at_commit(name, commit) if commit else name)}")
                files = source_of(stage.model.changed(**{key: wanted}), key).download()
                record_fetch(at_commit(name, Path(files[0]).parent.name), files)
                if not (commit and is_fetched(name)):  # other stages keep the newer commit that they fetched
                    record_fetch(name, files)
        for name in _data_sets(stage):
            say(f"fetching {name}")
            record_fetch(name, list(map(str, download_data(name))))
        task = open_task(stage)
        if stage.task:
            # Only the task's own code knows what it downloads, so its model is built once.
            say(f"building the model of {stage.task}")
            task.build(Settings(device="cpu"), torch.device("cpu"))
        for split in stage.data.splits:
            if error := (data := task.read(split)).refusal():
                raise error
            say(f"indexed `data.{split}`: {counted(len(data.index) // data.index.copies, 'row')}")
        if stage.task:
            if cache := task.options.cache(Settings(device="cpu", encoder_cache=True)):
                say("building its front end")
                cache.build(torch.device("cpu"))
            record_fetch(_downloads(stage)[0], [])


def go_offline_if_fetched(stages: Sequence[Stage], note: Callable[[str], None]) -> None:
    """Put the Hub client offline if everything is fetched. Otherwise, with no network, each request would time out.

    Call this before transformers is imported.
    """
    downloads = [name for stage in stages for name in (*_downloads(stage), *_data_sets(stage))]
    if downloads and OFFLINE_VARIABLE not in os.environ and all(map(is_fetched, downloads)):
        os.environ[OFFLINE_VARIABLE] = "1"
        note(f"using what `lowres fetch` downloaded, with no network; {OFFLINE_VARIABLE}=0 would ask the Hub again")


def _data_sets(stage: Stage) -> list[str]:
    paths = (source.path for split in stage.data.splits for source in stage.data.sources(split))
    return list(filter(is_on_hub, dict.fromkeys(paths)))


def _downloads(stage: Stage) -> list[str]:
    if stage.task:
        return [json.dumps([stage.task, stage.task_args], sort_keys=True)]
    return [name for name in stage.model.sources.values() if not Path(name).is_absolute()]
