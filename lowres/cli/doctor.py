"""`lowres doctor`"""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import profile_names
from lowres.cli.output import note
from lowres.config.heavy_imports import heavy_imports
from lowres.config.loading import ProfileFile, load_profile
from lowres.config.profile import Profile
from lowres.config.sizes import GIB
from lowres.errors import ExitCode
from lowres.launch.findings import (
    Finding,
    about_compiler,
    about_disk,
    about_gpus,
    about_host_memory,
    about_library,
)
from lowres.launch.preflight import libraries_for
from lowres.plan.hardware import PROCESS_BYTES


def doctor(
    profile: Annotated[
        str | None, typer.Option(help="By default, one detected from this machine.", autocompletion=profile_names)
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Also train a tiny model, and compare it with a plain loop on the CPU.")
    ] = False,
) -> None:
    """Check this machine against a profile."""
    source, findings = (load_profile(profile), []) if profile else _detected()
    passed = _report([*findings, *_about_machine(source.profile)])
    if train and passed:
        with heavy_imports():
            from lowres.launch.training_check.checking import check_training

        passed = _report(check_training(source, note))
    elif train:
        note("nothing was trained; mend the errors above first")
    if not passed:
        raise typer.Exit(ExitCode.WRONG_MACHINE)


def _detected() -> tuple[ProfileFile, list[Finding]]:
    from lowres.engines import cuda
    from lowres.launch.detection import detect_profile

    profile, mismatch = detect_profile(lambda _: None), cuda.unusable_gpu()
    print(f"Checking as: {profile.description}")
    return ProfileFile("detected", profile), [Finding("GPUs", "error", *mismatch)] if mismatch else []


def _about_machine(profile: Profile) -> list[Finding]:
    used = {name for settings in profile.choices() for name in libraries_for(settings)}
    return [
        *about_gpus(profile),
        about_host_memory(profile.devices * PROCESS_BYTES[profile.device]),
        about_disk(Path.cwd(), 0, GIB),
        *([about_compiler(profile.device)] if profile.compile else []),
        *(_about_importing(name, needed=name in used) for name in ("bitsandbytes", "deepspeed")),
    ]


def _report(findings: Iterable[Finding]) -> bool:
    """Print each as it comes. False if one is an error."""
    levels = set()
    for finding in findings:
        fix = f"\n        fix: {finding.fix}" * bool(finding.fix)
        print(f"{finding.level:<8}{finding.topic}: {finding.text}{fix}", flush=True)
        levels.add(finding.level)
    return "error" not in levels


def _about_importing(name: str, *, needed: bool) -> Finding:
    """Both compile or load native code, so being installed is not enough."""
    finding = about_library(name)
    if finding.level == "ok":
        # -P: a file of that name in the user's folder is not the library.
        command = [sys.executable, "-P", "-c", f"import {name}; print({name}.__version__)"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return Finding(name, "ok", f"version {done.stdout.split()[-1]} imports")
        reason = (done.stderr.strip().splitlines() or ["it crashed"])[-1]
        finding = Finding(name, "error", f"it does not import: {reason}", "reinstall it for this torch and CUDA")
    return finding if needed else Finding(name, "warning", f"{finding.text}; this profile does without", finding.fix)
