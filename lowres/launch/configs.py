"""The files, environment and command that start a plan's workers."""

import hashlib
import io
import json
import os
import shlex
import sys
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from ruamel.yaml import YAML

from lowres.config.settings import Settings
from lowres.engines.zero.config import deepspeed_config
from lowres.errors import LowresError
from lowres.files import locations
from lowres.files.locations import shown
from lowres.libraries import library_environment
from lowres.plan.plan import Plan
from lowres.run.folder import ACCELERATE_FILE, DEEPSPEED_FILE, PLAN_FILE

DEFAULT_PORT = 29600


class NodeAddress(NamedTuple):
    rank: int = 0
    host: str = "localhost"  # of node 0
    port: int = DEFAULT_PORT

    @property
    def host_and_port(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Launch:
    folder: Path
    files: dict[str, str]
    environment: dict[str, str]
    command: list[str]

    @property
    def shell_line(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*settings, shlex.join(self.command)])

    @property
    def listing(self) -> str:
        configs = [f"# {shown(self.folder / name)}\n{text}" for name, text in self.files.items() if name != PLAN_FILE]
        return "\n".join([*configs, f"# environment and command\n{self.shell_line}\n"])

    def write(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / DEEPSPEED_FILE).unlink(missing_ok=True)
            for name, text in self.files.items():
                (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise LowresError(
                f"cannot write there: {error.strerror}", where=shown(self.folder), fix="choose a writable folder"
            ) from error


def scratch_folder(content: str) -> Path:
    """For configs that belong in no run folder."""
    return locations.cache() / "plans" / hashlib.sha256(content.encode()).hexdigest()[:12]


def prepare_launch(plan: Plan, folder: Path, address: NodeAddress | None = None) -> Launch:
    """Only paths depend on `folder`, so a dump and a run folder hold the same configs."""
    counts = plan.parameters
    zero = deepspeed_config(plan, counts.trainable, counts.total - counts.cached, plan.stage.max_grad_norm)
    launch = prepare_program(
        plan, folder, zero, ["-m", "lowres.train.worker", str(folder / PLAN_FILE)], address or NodeAddress()
    )
    files = {PLAN_FILE: plan.model_dump_json(indent=2) + "\n"} | launch.files
    return replace(launch, files=files, environment=launch.environment | library_environment())


def prepare_program(
    settings: Settings, folder: Path, zero_config: dict[str, Any], program: list[str], address: NodeAddress
) -> Launch:
    files = {ACCELERATE_FILE: _as_yaml(_accelerate_config(settings, folder))}
    if settings.zero_stage:
        files[DEEPSPEED_FILE] = json.dumps(zero_config, indent=2) + "\n"
    command = [*_accelerate_launch(), "--config_file", str(folder / ACCELERATE_FILE), "--quiet"]
    if settings.nodes > 1:
        # Not in the config file, which all nodes share.
        command += [
            f"--machine_rank={address.rank}",
            f"--main_process_ip={address.host}",
            f"--main_process_port={address.port}",
        ]
    return Launch(folder, files, _environment(settings, address), [*command, *program])


def _accelerate_config(settings: Settings, folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        # MULTI_GPU on the CPU too: without MPI, MULTI_CPU starts a single process.
        "distributed_type": "DEEPSPEED" if settings.zero_stage else "MULTI_GPU" if settings.world_size > 1 else "NO",
        "num_machines": settings.nodes,
        "num_processes": settings.world_size,
        "main_process_port": 0,  # any free one
        "use_cpu": settings.device == "cpu" and settings.world_size == 1 and not settings.zero_stage,
    }
    if settings.zero_stage:
        # Beside a config file, accelerate refuses even `mixed_precision: "no"`.
        file = str(folder / DEEPSPEED_FILE)
        config["deepspeed_config"] = {"deepspeed_config_file": file, "zero3_init_flag": settings.zero_stage == 3}
    else:
        config["mixed_precision"] = "no" if settings.dtype == "fp32" else settings.dtype
    if settings.nodes > 1:
        del config["main_process_port"]
        config |= {"rdzv_backend": "static", "same_network": True}
        if settings.zero_stage:
            config["deepspeed_config"]["deepspeed_multinode_launcher"] = "standard"  # torchrun, not ssh
    return config


def _environment(settings: Settings, address: NodeAddress) -> dict[str, str]:
    threads = max(1, _usable_cores() // settings.devices)
    defaults = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    required = {}
    if settings.device == "cuda":
        # Clips differ in length, which fragments fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    else:
        required["CUDA_VISIBLE_DEVICES"] = ""
        if settings.zero_stage:
            required["DS_ACCELERATOR"] = "cpu"
        if (
            sys.platform == "linux"
            and address.host in ("localhost", "127.0.0.1")
            and (settings.world_size > 1 or settings.zero_stage)
        ):
            defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return {name: os.environ.get(name) or value for name, value in defaults.items()} | required


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _accelerate_launch() -> list[str]:
    """The accelerate of this Python, whatever is on the PATH."""
    script = Path(sysconfig.get_path("scripts")) / "accelerate"
    return [str(script), "launch"] if script.exists() else [sys.executable, "-m", "accelerate.commands.launch"]


def _as_yaml(values: dict[str, Any]) -> str:
    yaml = YAML()
    yaml.version = (1, 1)  # accelerate reads 1.1, where a bare `no` is false
    yaml.width = sys.maxsize
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
