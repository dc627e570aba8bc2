"""Find, load and validate the stages and the profile that the command line names."""

import difflib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowres.config.deepspeed import require_not_owned
from lowres.config.document import Document, Key, Origin, with_parents
from lowres.config.overrides import overrides_for
from lowres.config.profile import Profile
from lowres.config.schema import validate
from lowres.config.stage import CODEC_DEFAULTS, WHISPER_MAX_TOKENS, WINDOW_SECONDS, Stage
from lowres.config.task_names import TaskName
from lowres.config.yaml_files import read_yaml
from lowres.errors import LowresError, did_you_mean, suggest
from lowres.files import locations
from lowres.files.locations import absolute, is_on_hub, matching, shown

YAML_SUFFIXES = (".yaml", ".yml")
# Setting a key unsets its inherited partner, which would otherwise override what the user has just set.
_STAGE_UNSETS = {"epochs": ["max_steps"], "max_steps": ["epochs"]}
# An inherited description is of the parent's hardware.
_PROFILE_UNSETS = {key: ["description"] for key in ("device", "devices", "nodes", "memory")}
_PROFILE_UNSETS["gpu"] = ["description", "memory"]
_MODEL_KEYS = (("model", "encoder"), ("model", "codec"), ("model", "llm"), ("model", "pretrained"))


@dataclass(frozen=True)
class ProfileFile:
    name: str
    profile: Profile
    free_host_bytes: int | None = None  # known only at a launch


@dataclass(frozen=True)
class StageFile:
    path: Path
    stage: Stage
    document: Document


def load_profile(name: str, assignments: Sequence[str] = ()) -> ProfileFile:
    path = _find_profile(name, None)
    document = with_parents(path, read_yaml, _find_profile, _PROFILE_UNSETS)
    document = document.overlaid(overrides_for(Profile, assignments, profile=True), _PROFILE_UNSETS)
    misplaced = {key: f"`{key}` belongs in the stage, which says what to train" for key in Stage.model_fields}
    profile = validate(Profile, document, misplaced)
    with document.locating_errors():
        profile.choices()
        require_not_owned(profile.deepspeed)
    return ProfileFile(path.stem, profile)


def load_stage(path: Path, assignments: Sequence[str] = (), *, need_data: bool = True) -> StageFile:
    path = _existing_file(absolute(path), "the stage file")
    document = with_parents(path, read_yaml, _find_parent_stage, _STAGE_UNSETS)
    return stage_from(path, document, assignments, need_data=need_data)


def stage_of_dict(
    values: dict[str, Any], name: str, assignments: Sequence[str], *, need_data: bool = True
) -> StageFile:
    """Load a stage as if it were a file of this name in the current folder."""
    path = Path.cwd() / name

    def read(file: Path) -> Document:
        return Document.of(values, Origin(name, path.parent)) if file == path else read_yaml(file)

    return stage_from(
        path, with_parents(path, read, _find_parent_stage, _STAGE_UNSETS), assignments, need_data=need_data
    )


def stage_from(path: Path, document: Document, assignments: Sequence[str], *, need_data: bool = True) -> StageFile:
    document = document.overlaid(overrides_for(Stage, assignments, profile=False), _STAGE_UNSETS)
    misplaced = {
        key: f"`{key}` belongs in the profile; to try a value, pass `--set profile.{key}=VALUE`"
        for key in Profile.model_fields
    }
    stage = validate(Stage, document, misplaced)
    if stage.model.architecture and "max_seconds" not in stage.data.model_fields_set:
        document.put(("data", "max_seconds"), WINDOW_SECONDS[stage.model.architecture])
    if stage.whisper_keys and "max_tokens" not in stage.data.model_fields_set:
        document.put(("data", "max_tokens"), WHISPER_MAX_TOKENS)
    if stage.model.codec:
        for key, value in CODEC_DEFAULTS.items():
            if document.get(key) is None:
                document.put(key, value)
        stage = validate(Stage, document, misplaced)
    with document.locating_errors():
        stage.require_model_or_task()
        stage.require_consistent_data()
        _resolve_paths(document, need_data)
        _resolve_task(document)
    return StageFile(path, Stage.model_validate(document.values), document)


def known_profiles() -> dict[str, Path]:
    """Return the profiles' paths by lower-case name. A user's profile hides a shipped one of the same name."""
    return {path.stem.lower(): path for path in _profile_files()}


def _profile_files() -> list[Path]:
    folders = (locations.shipped("profiles"), locations.user_profiles())
    return [path.resolve() for folder in folders for path in sorted(folder.glob("*")) if path.suffix in YAML_SUFFIXES]


def _find_profile(name: str, child: Path | None) -> Path:
    path = absolute(name, child.parent if child else None)
    if path.suffix in YAML_SUFFIXES or "/" in name:
        return _existing_file(path, "the profile", key="extends")
    # Leaving the child out lets a user's `4x24g` extend the shipped one.
    named = [file for file in _profile_files() if file.stem.lower() == name.lower() and file != child]
    if named:
        return named[-1]
    # Unlike Path.is_file(), isfile() takes a name that its suffix makes too long.
    beside = list(filter(os.path.isfile, (path.parent / f"{path.name}{end}" for end in (*YAML_SUFFIXES, ""))))
    if beside:
        return beside[0]
    raise LowresError(f"there is no profile `{name}`", key="extends", fix=suggest(name, known_profiles()))


def _find_parent_stage(name: str, child: Path) -> Path:
    return _existing_file(absolute(name, child.parent), "the stage file", key="extends")


def _resolve_paths(document: Document, need_data: bool) -> None:
    manifests, folders = _data_keys(document)
    remapped = [("data", "audio_remap", prefix) for prefix in document.get(("data", "audio_remap")) or ()]
    for key in (*manifests, *folders, *remapped, *_MODEL_KEYS, ("init_from",), ("output_dir",)):
        written = document.get(key)
        if written is None or (key in manifests and is_on_hub(written)):
            continue
        name, origin = ".".join(part for part in key if isinstance(part, str)), document.origin(key)
        if "\0" in written:
            raise LowresError(f"`{name}` holds a zero byte", where=origin.where, fix="put paths in single quotes")
        with document.locating_errors(key):
            path = absolute(written, origin.folder)
        if need_data and key in (*manifests, *folders) and not (path.exists() or any(matching(path))):
            what, is_like = ("file", _is_like_data) if key in manifests else ("folder", Path.is_dir)
            fix = (
                "write `*` in place of the braces"
                if re.search(r"\{.+\}", path.name)
                else _advice_for_path(path, is_like)
            )
            raise LowresError(f"the data {what} {shown(path)} does not exist", where=origin.where, fix=fix)
        document.put(key, model_name_or_folder(written, origin.folder, name) if key in _MODEL_KEYS else str(path))


def _resolve_task(document: Document) -> None:
    if written := document.get(("task",)):
        with document.locating_errors(("task",)):
            document.put(("task",), str(TaskName.parse(written).resolve(document.origin(("task",)).folder)))
    for name, value in (document.get(("task_args",)) or {}).items():
        folder = document.origin(("task_args", name)).folder
        document.put(("task_args", name), _with_absolute_paths(value, folder))


def _with_absolute_paths(value: Any, folder: Path) -> Any:
    """Make paths in a task's argument absolute. Text counts as a path if it has a slash and that path exists."""
    if isinstance(value, list):
        return [_with_absolute_paths(item, folder) for item in value]
    if isinstance(value, str) and "/" in value.rstrip("/") and "\0" not in value:
        with suppress(OSError, LowresError):  # the text is too long to be a path
            return str(path) if (path := absolute(value, folder)).exists() else value
    return value


def _data_keys(document: Document) -> tuple[list[Key], list[Key]]:
    """Return the keys that name manifests, and the keys that name folders of audio."""
    manifests: list[Key] = []
    folders: list[Key] = [("data", "audio_root"), ("data", "features"), ("data", "augment", "noise", "path")]
    for split in ("train", "eval"):
        key = ("data", split)
        items = document.get(key)
        if not isinstance(items, list):
            manifests.append(key)
            continue
        for at, item in enumerate(items):
            manifests.append((*key, at) if isinstance(item, str) else (*key, at, "path"))
            folders.append((*key, at, "audio_root"))
    return manifests, folders


def model_name_or_folder(written: str, base: Path, key: str | None = None) -> str:
    """Resolve a model's name to an absolute folder if it is one. Otherwise keep it, as a Hugging Face Hub name."""
    path = absolute(written, base)
    if path.is_dir():
        return str(path)
    if written.startswith((".", "/", "~")) or written.partition("@")[0].count("/") > 1 or path.exists():
        raise LowresError(f"there is no model folder {shown(path)}", key=key, fix=_advice_for_path(path, Path.is_dir))
    return written


def _existing_file(path: Path, what: str, key: str | None = None) -> Path:
    if path.is_dir():
        raise LowresError(f"{what} {shown(path)} is a folder", key=key, fix="name a file in it")
    if not path.exists():
        fix = _advice_for_path(path, lambda other: other.suffix in YAML_SUFFIXES)
        raise LowresError(f"{what} {shown(path)} does not exist", key=key, fix=fix)
    return path


def _is_like_data(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (*locations.MANIFEST_SUFFIXES, ".npy", "")


def _advice_for_path(path: Path, is_like: Callable[[Path], bool]) -> str:
    """Suggest a neighbour of the right kind that differs by a typo or by its ending, and not `test` for `train`."""

    def is_close(other: Path) -> bool:
        wanted, found = (it.name.lower().partition(".")[0] for it in (path, other))
        same_numbers = re.findall(r"\d+", wanted) == re.findall(r"\d+", found)
        shared = sum(block.size for block in difflib.SequenceMatcher(None, wanted, found).get_matching_blocks())
        return same_numbers and len(wanted) + len(found) - 2 * shared <= 2

    neighbours = [other.name for other in path.parent.glob("*") if other != path and is_close(other) and is_like(other)]
    return did_you_mean(path.name, neighbours) or (
        "check the path: in YAML it is relative to that file, and on the command line to the current folder"
    )
