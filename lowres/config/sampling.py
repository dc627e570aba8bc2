"""How a model that makes audio draws its tokens."""

from numbers import Integral, Real
from typing import Any, NamedTuple

from lowres.errors import LowresError

_RANGES: dict[str, tuple[Any, float, float]] = {
    "seed": (Integral, 0, 2**64 - 1),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, 1, 1_000_000),
    "max_seconds": (Real, 0.1, 86_400),
}


class Sampling(NamedTuple):
    seed: int = 0
    temperature: float = 0.7
    top_k: int = 50
    max_seconds: float | None = None  # by default, the stage's `data.max_seconds`

    def require_valid(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value: Any = getattr(self, name)
            if not ((isinstance(value, kind) and least <= value <= most) or (value is None and name == "max_seconds")):
                fix = f"give a {'whole ' * (kind is Integral)}number from {least} to {most:,}"
                raise LowresError(f"`{name}` cannot be {value!r}", fix=fix)
