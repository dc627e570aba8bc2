"""How a model that makes audio draws its tokens."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

from lowres.errors import LowresError


class Sampling(NamedTuple):
    seed: int = 0
    temperature: float = 0.7
    top_k: int = 50
    max_seconds: float | None = None  # by default, the stage's `data.max_seconds`

    def require_valid(self) -> None:
        rules: dict[str, tuple[Any, float]]
        rules = {"seed": (Integral, 0), "temperature": (Real, 0), "top_k": (Integral, 1), "max_seconds": (Real, 0.1)}
        for name, (kind, least) in rules.items():
            value: Any = getattr(self, name)
            is_valid = isinstance(value, kind) and least <= float(value) < math.inf
            if not (is_valid or (value is None and name == "max_seconds")):
                fix = f"give a {'whole ' * (kind is Integral)}number, {least} or more"
                raise LowresError(f"`{name}` cannot be {value!r}", fix=fix)
