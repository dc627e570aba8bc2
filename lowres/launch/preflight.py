"""Before a launch: refuse a machine that cannot run it, and mend what can be mended."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from lowres.config.checkpoints import KEPT
from lowres.config.loading import ProfileFile
from lowres.config.settings import Settings
from lowres.engines.memory_share import FP32
from lowres.errors import ExitCode, LowresError
from lowres.launch.findings import Finding, about_compiler, about_disk, about_gpus, about_host_memory, about_library
from lowres.plan.plan import Plan


def require_machine(source: ProfileFile, note: Callable[[str], None] = print) -> ProfileFile:
    """The profile, for the memory that is really free."""
    findings = list(about_gpus(source.profile))
    _act_on(findings, source.name, note)
    free = [finding.memory_bytes for finding in findings if finding.memory_bytes is not None]
    if not free:
        return source
    return replace(source, profile=source.profile.changed(memory=f"{max(1, min(free) // 2**20)}MiB"))


def require_machine_for_script(source: ProfileFile, settings: Settings, note: Callable[[str], None]) -> None:
    findings = about_gpus(source.profile) if settings.device == "cuda" else ()
    _act_on([*findings, *map(about_library, libraries_for(settings))], source.name, note)


def require_room(plan: Plan, note: Callable[[str], None]) -> None:
    weights = FP32 * plan.parameters.trainable
    checkpoint = weights * (1 if plan.optimizer == "sgd" else 3)
    findings = [
        about_host_memory(plan.memory.host_bytes or 0),
        about_disk(plan.run.path, weights, weights + (KEPT + 1) * checkpoint),
        *map(about_library, [*libraries_for(plan), *plan.stage.trackers]),
        *([about_compiler(plan.device)] if plan.compile else []),
    ]
    _act_on(findings, plan.profile, note)


def libraries_for(settings: Settings) -> list[str]:
    eight_bits = settings.quantization != "none" or "8bit" in settings.optimizer
    return ["bitsandbytes"] * eight_bits + ["deepspeed"] * bool(settings.zero_stage)


def _act_on(findings: Iterable[Finding], profile: str, note: Callable[[str], None]) -> None:
    for finding in findings:
        if finding.level == "error":
            where = f"`{profile}`, {finding.topic}"
            raise LowresError(finding.text, where=where, fix=finding.fix, exit_code=ExitCode.WRONG_MACHINE)
        if finding.level == "warning":
            note(f"{finding.topic}: {finding.text}; {finding.fix}")
            os.environ.update(finding.environment)
