"""Describe whatever `lowres eval` is given as a stage that starts from it: a run, an export, or a stage file."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowres.config.document import Document, Origin, merged
from lowres.config.loading import StageFile, load_stage, stage_from
from lowres.config.stage import DataSpec, Stage
from lowres.errors import LowresError
from lowres.files.atomic import read_errors
from lowres.files.hub_cache import at_commit
from lowres.files.locations import shown
from lowres.launch.fetch import go_offline_if_fetched
from lowres.run.base_models import located
from lowres.run.exports import exported_settings, require_trust, scoring_keys
from lowres.run.folder import PLAN_FILE, DamagedError, RunFolder
from lowres.run.moved import stored_stage
from lowres.run.saved_model import SavedModel, open_saved

# Enough rows for any profile's largest micro-batch on many ranks.
_ROWS_IN_A_STEP = 1024
_KEYS_OF_THE_MODEL = ("model", "task", "task_args", "init_from", "seed")
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Evaluated:
    path: Path
    document: Document  # the keys that describe the model, the data and the scores
    predictions: Path  # the folder for its answers
    step: int | None = None  # for the names of those files, unless these are a run's final weights
    saved: SavedModel | None = None
    original: Stage | None = None  # as it is trained

    def stage(self, assignments: Sequence[str], scratch: Path) -> StageFile:
        """Return the stage that only evaluates. It is planned as if it trained a small part, which needs no less."""
        document, keys = copy.deepcopy(self.document), _keys_of(assignments)
        data = document.values.setdefault("data", {})
        data.pop("augment", None)
        if "data.eval" in keys:
            data |= {"eval_fraction": None, "eval_split_by": None}
        if not (data.get("eval_fraction") or "data.eval_fraction" in keys):
            data["train"] = str(self.path)  # a placeholder, since the training data may be gone
        document.values |= {"batch_size": _ROWS_IN_A_STEP, "max_steps": 1, "output_dir": str(scratch)}
        file = stage_from(self.path, document, assignments)
        if not (spec := file.stage.data).has_eval:
            problem = "it has no `data.eval` or `data.eval_fraction`"
            raise LowresError(problem, where=shown(self.path), fix="pass --data FILE")
        return replace(file, stage=file.stage.changed(data=spec.changed(train=spec.eval or spec.train)))


def open_evaluated(path: Path, assignments: Sequence[str], note: Callable[[str], None], *, trusted: bool) -> Evaluated:
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        return _of_stage(path, assignments)
    if (path / "model.bin").exists():  # CTranslate2's, which has a config.json too
        problem = "lowres cannot run a CTranslate2 model"
        raise LowresError(problem, where=shown(path), fix="evaluate its run, or an export without --format")
    if (path / _ADAPTER_CONFIG).is_file() or (path / "config.json").is_file():
        return _of_stock_export(path, trusted=trusted)
    saved = open_saved(path, note)
    require_trust(saved.record, saved.path, trusted=trusted)
    record = located(saved.record, stored_stage(saved.run), note, skipped=_keys_of(assignments))
    values = _values_of(replace(saved, record=record))
    folder = _beside(path) if saved.is_export else saved.run.predictions(0).parent
    step = saved.record.learnt["step"] if saved.is_checkpoint else None
    return Evaluated(saved.path, _document(values, saved.run.path), folder, step, saved, stored_stage(saved.run))


def data_spec_for_generation(saved: SavedModel, assignments: Sequence[str]) -> DataSpec:
    """Return the keys with which `lowres generate` reads a manifest: the run's own, and then those of `--set`."""
    if stray := [key for key in _keys_of(assignments) if not key.startswith("data.")]:
        problem = f"`--set {stray[0]}` does not say how to read a manifest"
        raise LowresError(problem, fix="give a key of `data`, as in `--set data.columns.audio=clip`")
    values = merged(_values_of(saved), {"data": {"train": str(saved.path)}, "output_dir": str(saved.path)})
    return stage_from(saved.path, _document(values, saved.run.path), assignments, need_data=False).stage.data


def _values_of(saved: SavedModel) -> dict[str, Any]:
    run, record, stage = saved.run, saved.record, stored_stage(saved.run, prefer_old=True)
    data = {"prompt": record.prompt, "max_tokens": record.max_tokens}
    data |= {"max_seconds": seconds} if (seconds := record.learnt.get("data.max_seconds")) else {}
    values: dict[str, Any] = {"init_from": str(saved.path), "seed": record.learnt.get("seed", 0), "data": data}
    if saved.is_export:
        values = merged(values, exported_settings(saved.path))
    elif stage:
        values |= {"data": stage.data.model_dump(), "eval": scoring_keys(stage)}
    elif record.task or (run.path / PLAN_FILE).exists():
        raise DamagedError(run.path / PLAN_FILE, "it is needed to find the stage's data and task")
    if stage and record.task:
        return values | stage.model_dump(include={"task", "task_args"})
    if record.model.codec:
        return merged(values, {"model": record.model.model_dump(), "eval": {"samples": 0}})
    return values | {"model": record.model.model_dump(), "train": "decoder" if record.labels else "projector"}


def _of_stage(path: Path, assignments: Sequence[str]) -> Evaluated:
    # The dev set is replaced later, when its conflict with `data.eval_fraction` can be settled.
    file = load_stage(path, [it for it in assignments if _keys_of([it]) != ["data.eval"]], need_data=False)
    stage = file.stage
    values = {key: value for key, value in file.document.values.items() if key in (*_KEYS_OF_THE_MODEL, "data")}
    with file.document.locating_errors():
        values |= {"eval": scoring_keys(stage)} | ({} if stage.task else {"train": _small_part(stage)})
    folder = RunFolder(Path(stage.output_dir)).predictions(0).parent
    return Evaluated(file.path, Document(values, file.document.origins), folder, step=0, original=stage)


def _of_stock_export(path: Path, *, trusted: bool) -> Evaluated:
    """Open a folder for transformers or peft. An adapter is loaded over the model that its config names."""
    model: dict[str, Any] = {"pretrained": str(path), "trust_remote_code": trusted}
    values = exported_settings(path)
    if (config := path / _ADAPTER_CONFIG).is_file():
        try:
            with read_errors(config):
                named = json.loads(config.read_bytes())
            base, revision = named["base_model_name_or_path"] + "", named.get("revision")
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(config, "it names no base model") from error
        model["pretrained"], values["init_from"] = at_commit(base, revision) if revision else base, str(path)
    values = merged(values, {"model": model})
    draft = merged(values, {"train": "encoder", "data": {"train": str(path)}, "output_dir": str(path)})
    values["train"] = _small_part(stage_from(path, _document(draft, path), (), need_data=False).stage)
    return Evaluated(path, _document(values, path), _beside(path))


def _beside(export: Path) -> Path:
    """An export is often uploaded whole, so its answers are kept out of it."""
    return Path.cwd() / f"{export.name}-predictions"


def _small_part(stage: Stage) -> str:
    if stage.model.codec:
        return "llm"
    go_offline_if_fetched([stage], lambda _: None)
    from lowres.models.whisper.builder import is_whisper

    return "decoder" if is_whisper(stage.model) else "projector"


def _keys_of(assignments: Sequence[str]) -> list[str]:
    return [text.partition("=")[0].strip() for text in assignments]


def _document(values: dict[str, Any], folder: Path) -> Document:
    return Document.of(values, Origin(shown(folder), folder))
