"""Find a part of a stock model, such as its encoder, in the model's files."""

import re
from collections.abc import Mapping

from torch import nn

from lowres.errors import LowresError, first_few
from lowres.models.llm import ANY_PREFIX
from lowres.models.pretrained import Pretrained


def prefix_pattern(path: str) -> str:
    """Return a regular expression for the start of a tensor's name in the files, given its module's path."""
    return ANY_PREFIX + re.escape(path.removeprefix("model.") + ".")


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """Apply the first of the regular expressions that matches the start of `name`, if any does."""
    return next((re.sub(old, new, name) for old, new in renames.items() if re.match(old, name)), name)


def load_part(module: nn.Module, source: Pretrained, path: str, renames: Mapping[str, str] = {}) -> None:
    """Load the stock model's weights and saved buffers under `path` into `module`. The files may need `renames`."""
    prefix = re.compile(prefix_pattern(path))
    stored = source.tensors(lambda name: prefix.match(renamed(name, renames)))
    found = {prefix.sub("", renamed(name, renames)): value for name, value in stored.items()}
    # A batch norm's count of batches is an integer, which only its training reads.
    own = {name: it for name, it in module.state_dict(keep_vars=True).items() if it.is_floating_point()}
    if wrong := [f"{path}.{name}" for name, it in own.items() if name not in found or found[name].shape != it.shape]:
        raise LowresError(
            f"these weights of {source.name} did not load, and would be random:{first_few(wrong)}",
            key=source.key,
            fix="use a complete model, saved by save_pretrained()",
        )
    for name, tensor in own.items():
        tensor.data = found[name].to(tensor.dtype)
