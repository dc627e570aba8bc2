"""The engine that settings ask for."""

from lowres.config.settings import Settings
from lowres.engines.base import Engine
from lowres.engines.replicated.engine import ReplicatedEngine


def join(settings: Settings) -> Engine:
    if not settings.zero_stage:
        return ReplicatedEngine(settings)
    from lowres.engines.zero.engine import ZeroEngine  # DeepSpeed is slow to import

    return ZeroEngine(settings)
