"""The largest numbers that lowres accepts. Each is far beyond real use, and stops an overflow or an endless plan."""

from collections.abc import Iterator
from typing import Any

from lowres.config.document import Document, Key
from lowres.errors import LowresError

_MAX_INTEGER = 2**63 - 1
MAX_EPOCH = 2**32  # examples; an epoch's order is held in memory
# By key. A number that is missing here works at any size, so a huge value can stand for "never" or "no limit".
LIMITS = {
    "model.projector.stack": 2**20,
    "lora.rank": 2**20,
    "encoder_lora.rank": 2**20,
    "data.max_seconds": 10**14,  # its samples must fit in 64 bits
    "data.max_tokens": _MAX_INTEGER,
    "data.train.weight": MAX_EPOCH,
    "batch_size": _MAX_INTEGER,
    "epochs": _MAX_INTEGER,
    "max_steps": _MAX_INTEGER,
    "warmup_steps": _MAX_INTEGER,
    "devices": 2**16,
    "nodes": 2**16,
}
# What one traced pass may hold. Its token ids and positions are real, so its size costs time and host memory.
MAX_TRACED_EXAMPLES = 2**16
MAX_TRACED_TOKENS = 2**22
MAX_TRACED_SECONDS = 200_000


def require_at_most(limit: int, value: float, name: str, where: str | None = None) -> None:
    if value > limit:
        raise LowresError(f"`{name}` is over its limit of {limit:,}", where=where, fix="lower it")


def require_within_limits(document: Document) -> None:
    """Check the numbers of a stage or a profile that has passed its schema."""
    for key, value in _numbers(document.values, ()):
        if (name := ".".join(part for part in key if isinstance(part, str))) in LIMITS:
            require_at_most(LIMITS[name], value, name, document.origin(key).where)


def _numbers(value: Any, key: Key) -> Iterator[tuple[Key, float]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(item, (*key, name))
    elif isinstance(value, int | float):
        yield key, value
