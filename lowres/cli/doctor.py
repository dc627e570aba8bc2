"""`lowres doctor`"""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from lowres.cli.options import profile_names
from lowres.config.loading import load_profile
from lowres.config.sizes import GIB
from lowres.errors import ExitCode
from lowres.launch.findings import Finding, about_disk, about_gpus, about_host_memory, about_library
from lowres.launch.preflight import libraries_for
from lowres.plan.hardware import PROCESS_BYTES


def doctor(
    profile: Annotated[
        str | None, typer.Option(help="By default, one detected from this machine.", autocompletion=profile_names)
    ] = None,
) -> None:
    """Check this machine against a profile."""
    if profile:
        checked = load_profile(profile).profile
    else:
        from lowres.launch.detection import detect_profile

        checked = detect_profile(lambda _: None)
        print(f"Checking as: {checked.description}")
    used = {name for settings in checked.choices() for name in libraries_for(settings)}
    findings = [
        *about_gpus(checked),
        about_host_memory(checked.devices * PROCESS_BYTES[checked.device]),
        about_disk(Path.cwd(), 0, GIB),
        *(_about_importing(name, needed=name in used) for name in ("bitsandbytes", "deepspeed")),
    ]
    for finding in findings:
        print(
            f"{finding.level:<8}{finding.topic}: {finding.text}" + f"\n        fix: {finding.fix}" * bool(finding.fix)
        )
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(ExitCode.WRONG_MACHINE)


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
