"""Write and submit the sbatch script of a launch."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lowres.config.profile import Profile
from lowres.errors import ExitCode, LowresError

_CPUS_PER_DEVICE = 4
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}


def sbatch_script(profile: Profile, name: str, arguments: Sequence[str]) -> str:
    """Return an sbatch script that runs `lowres launch` with `arguments`, in the current folder."""
    spec = profile.slurm
    wants_gpus = profile.device == "cuda" and not _GPU_OPTIONS & spec.options.keys()
    options = {
        "job-name": name,
        "nodes": profile.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": _CPUS_PER_DEVICE * profile.devices,
        "gres": f"gpu:{profile.devices}" if wants_gpus else None,
        **spec.model_dump(include={"time", "partition", "account"}),
        # The signal goes to the launchers, and not to the script, which must survive to requeue the job.
        "signal": f"TERM@{spec.warning_seconds}",
        "requeue": "",
        "chdir": Path.cwd(),
        "output": "lowres-%j.out",
        "open-mode": "append",
    }
    chosen = {key: value for key, value in options.items() if value is not None}
    chosen |= {key: value or "" for key, value in spec.options.items()}
    # Since Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
    step = ["srun", f"--cpus-per-task={chosen['cpus-per-task']}", sys.executable, "-m", "lowres", "launch", *arguments]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{key}={_quoted(str(value))}" if value else f"#SBATCH --{key}" for key, value in chosen.items()),
        "",
        shlex.join(step),
        "code=$?",
        "# 143 is a stop with a checkpoint. A job that was cancelled is no longer RUNNING.",
        f'if [ "$code" = 143 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {spec.max_requeues} ] &&',
        """    [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then""",
        '    scontrol requeue "$SLURM_JOB_ID"',
        "fi",
        'exit "$code"',
    ]
    return "\n".join(lines) + "\n"


def submit(script: str) -> str:
    """Submit the script, and return the job's id."""
    try:
        done = subprocess.run(["sbatch", "--parsable"], input=script, stdout=subprocess.PIPE, text=True, check=False)
    except OSError as error:
        fix = "run this on the cluster's login node, or use --slurm, which prints the script"
        raise LowresError(f"cannot run sbatch: {error.strerror}", fix=fix, exit_code=ExitCode.WRONG_MACHINE) from error
    if done.returncode:
        raise LowresError("sbatch refused the job", fix="check the profile's `slurm` block; --slurm prints the script")
    return done.stdout.strip()


def _quoted(value: str) -> str:
    """Quote a value for an #SBATCH line, which sbatch parses by its own rules, not the shell's."""
    if not value.isprintable():
        raise LowresError(f"{value!r} cannot go into an sbatch script", fix="use a name with no line break or tab")
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
