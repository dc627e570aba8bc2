"""Check the machine before a launch: stop on an error, and work around each warning where possible."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from lowres.config.loading import ProfileFile
from lowres.config.settings import Settings
from lowres.config.sizes import format_bytes
from lowres.data.shards import cache_space
from lowres.engines.registry import engine_spec
from lowres.engines.spec import FP32
from lowres.errors import ExitCode, LowresError
from lowres.files import locations
from lowres.launch.machine.checks import (
    CheckResult,
    check_compiler,
    check_converted_weights,
    check_disk,
    check_gpus,
    check_host_memory,
    check_library,
    check_stated_host_memory,
    free_host_bytes,
)
from lowres.plan.plan import CONVERTED_WEIGHTS, Plan
from lowres.run.base_models import converted_folder
from lowres.run.checkpoints import run_folder_bytes


def require_machine(source: ProfileFile, note: Callable[[str], None] = print) -> ProfileFile:
    """Check the GPUs and the host, and return the profile with their memory lowered to what is free."""
    results = [*check_gpus(source.profile), *check_stated_host_memory(source.profile)]
    source = with_free_host_memory(source)
    _raise_or_warn(results, source.name, note)
    free = [result.memory_bytes for result in results if result.memory_bytes is not None]
    if not free:
        return source
    return replace(source, profile=source.profile.changed(memory=f"{max(1, min(free) // 2**20)}MiB"))


def with_free_host_memory(source: ProfileFile) -> ProfileFile:
    return replace(source, free_host_bytes=free_host_bytes())


def require_machine_for_script(source: ProfileFile, settings: Settings, note: Callable[[str], None]) -> None:
    results = check_gpus(source.profile) if settings.device == "cuda" else ()
    _raise_or_warn([*results, *map(check_library, libraries_for(settings))], source.name, note)


def require_resources(plan: Plan, note: Callable[[str], None]) -> None:
    """Check the host memory, disk space, libraries and compiler that the plan needs."""
    trainable = plan.parameters.trainable
    results = [
        check_host_memory(plan.memory.host_bytes or 0),
        check_disk(plan.run.path, FP32 * trainable, run_folder_bytes(trainable, plan.optimizer_spec)),
        *map(check_library, [*libraries_for(plan), *plan.stage.trackers]),
        *([check_compiler(plan.device)] if plan.compile else []),
    ]
    if converted := plan.disk_parts.get(CONVERTED_WEIGHTS):
        model = plan.pinned_stage.model
        results.append(
            check_converted_weights(converted_folder(model.pretrained or model.sources["llm"], plan), converted)
        )
    _raise_or_warn(results, plan.profile, note)


def libraries_for(settings: Settings) -> list[str]:
    """The libraries, beside torch, that workers with these settings import."""
    quantizer = "bitsandbytes" if settings.quantization != "none" else None
    used = dict.fromkeys([quantizer, settings.optimizer_spec.library, engine_spec(settings).library])
    return [name for name in used if name and name != "torch"]


def _raise_or_warn(results: Iterable[CheckResult], profile: str, note: Callable[[str], None]) -> None:
    for result in results:
        if result.level == "error":
            where = f"`{profile}`, {result.topic}"
            raise LowresError(result.text, where=where, fix=result.fix, exit_code=ExitCode.WRONG_MACHINE)
        if result.level == "warning":
            note(f"{result.topic}: {result.text}; {result.fix}")
            os.environ.update(result.environment)


def cache_shortfall(plan: Plan) -> str | None:
    """Return a note for the user if the encoder cache does not fit on disk, and otherwise None."""
    folder = locations.encoder_cache()
    room = cache_space(folder)
    if not (plan.cache_bytes and plan.train_data) or plan.cache_bytes <= room:
        return None
    # Counting the clips that are already cached needs torch, so it is done only when space is short.
    from lowres.tasks.registry import reopen_task

    cache = reopen_task(plan.pinned_stage, plan.record).options.cache(plan)
    assert cache
    entries = cache.entries(plan.examples_used())
    needed = sum(cache.count_bytes(entry) for entry in entries if cache.key(entry) not in cache.shards)
    if needed <= room:
        return None
    return (
        f"the encoder cache needs {format_bytes(needed)} more, but only {format_bytes(room)} is available in {folder}, "
        "so clips are encoded on the fly; XDG_CACHE_HOME moves the cache, and `lowres cache clear` empties it"
    )
