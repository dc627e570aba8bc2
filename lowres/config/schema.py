"""The base class of all schemas, and the messages for mistakes in stage and profile files."""

from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from lowres.config.document import Document, Key
from lowres.config.limits import require_within_limits
from lowres.errors import LowresError, did_you_mean, suggest

T = TypeVar("T")
S = TypeVar("S", bound="Schema")


class Schema(BaseModel):
    # Strict, so that `batch_size: true` is a mistake and not 1.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
    auto_values: ClassVar[Mapping[str, Any]] = {}  # for each key that takes `auto`

    def changed(self, **values: Any) -> Self:
        """Return a copy with these values. Unlike with `model_copy`, an unknown name is an error."""
        if unknown := values.keys() - type(self).model_fields.keys():
            raise ValueError(f"{type(self).__name__} has no field {', '.join(unknown)}")
        return self.model_copy(update=values)


def dumped_if_set(default: Any) -> Any:
    """Declare a field that dumps leave out at its default, so that it changes no fingerprint of stages without it."""
    return Field(default=default, exclude_if=lambda value: value == default)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


OneOrMore = Annotated[list[T], BeforeValidator(as_list), Field(min_length=1)]
Name = Annotated[str, Field(min_length=1)]
# pydantic puts the tags of a union's members among the keys in an error. This prefix lets us filter them out.
UNION_TAG = "\0"

# What other trainers call our keys.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "r": "lora.rank",
    "target_modules": "lora.targets",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "lr_scheduler_type": "schedule",
    "cutoff_len": "data.max_tokens",
    "precision": "dtype",
    "mixed_precision": "dtype",
    "gpus": "devices",
    "num_gpus": "devices",
}
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "dict_type": "a section of `key: value` lines",
    "model_type": "a section of `key: value` lines",
}


def validate(schema: type[S], document: Document, misplaced: Mapping[str, str]) -> S:
    """Validate a document, with readable errors. `misplaced` has advice for keys of the other kind of file."""
    try:
        valid = schema.model_validate(document.values)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing: report the cause first.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        mistakes = [_explain(schema, document, detail, misplaced) for detail in details]
        raise (mistakes[0] if len(mistakes) == 1 else LowresError("\n".join(map(str, mistakes)))) from None
    require_within_limits(document)
    return valid


def annotation_at(schema: type[Schema], key: Key) -> Any:
    """The type of a key, or None if the schema has no such key."""
    annotation: Any = schema
    for name in key:
        if isinstance(name, str):
            field = _fields(annotation).get(name)
            annotation = field.annotation if field else None
    return annotation


def _fields(annotation: Any) -> dict[str, Any]:
    """Return the fields of the section that this type holds, either directly or in a list."""
    for member in alternatives(annotation):
        is_list = get_origin(member) is list
        if fields := _fields(get_args(member)[0]) if is_list else getattr(member, "model_fields", {}):
            return fields
    return {}


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [plain for member in get_args(annotation) for plain in alternatives(member)]
    return [annotation]


def dotted_keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for name, field in getattr(schema, "model_fields", {}).items():
        yield prefix + name
        yield from dotted_keys(field.annotation, f"{prefix}{name}.")


def _explain(
    schema: type[Schema], document: Document, detail: ErrorDetails, misplaced: Mapping[str, str]
) -> LowresError:
    key = detail["loc"] = tuple(part for part in detail["loc"] if not str(part).startswith((UNION_TAG, "[key]")))
    kind, value = detail["type"], detail["input"]
    name = ".".join(part for part in key if isinstance(part, str))
    given = "nothing" if value is None else f"`{str(value).lower() if isinstance(value, bool) else value}`"
    fix: str | None = None
    if kind == "extra_forbidden":
        problem, fix = f"unknown key `{name}`", _advice_for_key(schema, key, misplaced)
    elif kind == "model_type" and key == ("eval",) and isinstance(value, str):
        problem, fix = "`eval` is a section of settings", "name the data in `data.eval`"
    elif kind == "missing":
        problem, fix = f"`{name}` is missing", "add it; it has no default"
    elif key == ("format_version",):
        problem, fix = f"this lowres reads format version 1, not {given}", "upgrade lowres"
    elif kind == "literal_error":
        problem, fix = f"`{name}` cannot be {given}", suggest(value, _literals(annotation_at(schema, key)))
    elif kind in _EXPECTED:
        expected = "true, false or auto" if kind == "bool_type" and name in schema.auto_values else _EXPECTED[kind]
        problem, fix = f"`{name}` must be {expected}, but is {given}", _advice_for_type(schema, detail)
    elif kind in ("too_short", "string_too_short"):
        problem, fix = f"`{name}` is empty", "give it a value"
    else:
        rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        problem = f"`{name}` cannot be {given}: {rule}"
    return LowresError(problem, where=document.origin(key).where, fix=fix)


def _advice_for_key(schema: type[Schema], key: Key, misplaced: Mapping[str, str]) -> str:
    word = str(key[-1])
    everywhere = list(dotted_keys(schema))
    siblings = list(_fields(annotation_at(schema, key[:-1]))) + ([] if key[:-1] else ["extends"])
    meant = _OTHER_NAMES.get(word, word)
    exact = [name for name in everywhere if meant in (name, name.rpartition(".")[2], name.replace(".", "_"))]
    if exact:
        return f"did you mean `{exact[0]}`?"
    if meant in misplaced:
        return misplaced[meant]
    return did_you_mean(word, siblings) or did_you_mean(word, everywhere) or f"the keys here are {', '.join(siblings)}"


def _advice_for_type(schema: type[Schema], detail: ErrorDetails) -> str | None:
    kind, value = detail["type"], detail["input"]
    if kind == "model_type":
        return f"its keys are {', '.join(_fields(annotation_at(schema, detail['loc'])))}"
    if kind == "dict_type":
        return "write it like `{/their/folder: /my/folder}`" if "audio_remap" in detail["loc"] else None
    if value is None:
        return "give it a value, or remove the line"
    if kind == "string_type":
        return "give one value, in quotes"
    if kind == "bool_type":
        synonyms = {"yes": "true", "on": "true", "no": "false", "off": "false"}
        choices = ["true", "false", *["auto"] * (detail["loc"][0] in schema.auto_values)]
        return did_you_mean(synonyms.get(str(value).lower(), value), choices)
    return "write it in digits, with no quotes, commas or unit"


def _literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(value) for value in get_args(annotation)]
    return [value for member in get_args(annotation) for value in _literals(member)]
