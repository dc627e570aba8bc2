"""Parse `--set KEY=VALUE` into a Document, to merge over a stage or a profile."""

from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_origin

from ruamel.yaml.error import YAMLError

from lowres.config.document import Document, Origin
from lowres.config.schema import Schema, alternatives, annotation_at
from lowres.config.yaml_files import parse_yaml
from lowres.errors import LowresError

PROFILE_PREFIX = "profile."


def overrides_for(schema: type[Schema], assignments: Sequence[str], *, profile: bool) -> Document:
    document = Document()
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        origin = Origin(f"--set {assignment}", Path.cwd())
        key = tuple(name.strip().removeprefix(PROFILE_PREFIX).split("."))
        if not equals or not all(key):
            raise LowresError("expected KEY=VALUE", where=origin.where, fix="write it like `--set batch_size=16`")
        if name.strip().startswith(PROFILE_PREFIX) != profile:
            continue
        if key == ("extends",):
            raise LowresError("`extends` cannot be overridden", where=origin.where, fix="set it in the file")
        try:
            value, inner_keys = _value(text, annotation_at(schema, key))
        except YAMLError as error:
            raise LowresError(
                "the value is not valid YAML", where=origin.where, fix="close every quote and bracket"
            ) from error
        layer = Document()
        layer.put(key, value)
        layer.origins = dict.fromkeys(
            [*(key[:end] for end in range(1, len(key))), *(key + k for k in inner_keys)], origin
        )
        document = document.overlaid(layer, unsets={})
    return document


def _value(text: str, annotation: Any) -> tuple[Any, dict[Any, int]]:
    accepted = alternatives(annotation)
    takes_list = any(get_origin(kind) is list for kind in accepted)
    # Text is taken as typed: read as YAML, a prompt would lose all that follows a ` #`.
    if str in accepted and not (text == "null" and NoneType in accepted) and not (takes_list and text.startswith("[")):
        return text, {(): 1}
    if "," in text and not text.startswith("[") and takes_list:
        text = f"[{text}]"
    return parse_yaml(text)
