"""Get the rules for a stage's text without importing torch. A subprocess reads them once, and they are cached."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from lowres.config.stage import Stage
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.atomic import cache_file
from lowres.files.hub_cache import model_files
from lowres.files.stamps import digest, stamps
from lowres.run.changes import saved_record
from lowres.run.folder import RunFolder
from lowres.run.lineage import with_inherited_tokens
from lowres.tasks.audio_llm.tokenization import TextRules
from lowres.tasks.codec_lm.tokenization import PromptRules
from lowres.tasks.whisper.labels import LabelRules
from lowres.version import __version__

Rules = TextRules | LabelRules | PromptRules
_FORMAT_VERSION = 3


def text_rules(stage: Stage) -> Rules | str:
    """Return the stage's rules, or the reason why they could not be read from the model."""
    if stage.init_from:
        with suppress(LowresError):  # a launch reports it
            stage = with_inherited_tokens(stage, saved_record(RunFolder.of(Path(stage.init_from))))
    with suppress(OSError, ValueError):
        return TypeAdapter(Rules).validate_json(_path(stage).read_bytes())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        rules = process.submit(_read, stage).result()
    if isinstance(rules, Rules):
        with cache_file(_path(stage)) as file:  # a new path, if the models' files were just downloaded
            file.write(rules.model_dump_json().encode())
    return rules


def _path(stage: Stage) -> Path:
    files = stamps(file for name in stage.model.sources.values() for file in model_files(name))
    versions = _FORMAT_VERSION, __version__, version("transformers"), version("tokenizers")
    key = digest([stage.model.model_dump(), stage.data.max_seconds, stage.train, versions, *files])
    return locations.indexes() / f"{key}.text.json"


def _read(stage: Stage) -> Rules | str:
    from lowres.models.pretrained import silence_transformers
    from lowres.tasks.registry import open_built_in

    silence_transformers()
    try:
        return open_built_in(stage).text_rules
    except LowresError as error:
        return error.problem
