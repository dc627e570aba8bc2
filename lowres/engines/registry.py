"""Find and create the engine for given settings."""

import pkgutil
from typing import TYPE_CHECKING

from lowres.config.settings import Settings
from lowres.engines.replicated.spec import ReplicatedSpec
from lowres.engines.spec import EngineSpec
from lowres.engines.zero.spec import Zero3Spec, ZeroSpec

if TYPE_CHECKING:
    from lowres.engines.base import Engine

_BY_ZERO_STAGE: dict[int, type[EngineSpec]] = {0: ReplicatedSpec, 1: ZeroSpec, 2: ZeroSpec, 3: Zero3Spec}


def engine_spec(settings: Settings) -> EngineSpec:
    return _BY_ZERO_STAGE[settings.zero_stage](settings)


def create_engine(settings: Settings) -> "Engine":
    spec = engine_spec(settings)
    return pkgutil.resolve_name(spec.engine_class)(spec)
