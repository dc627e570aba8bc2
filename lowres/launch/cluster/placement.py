"""Find this node's rank and node 0's address, from flags or from Slurm."""

import os
import re
import subprocess
from contextlib import suppress

from lowres.errors import LowresError
from lowres.launch.configs import DEFAULT_PORT, NodeAddress


def find_address(nodes: int, rank: int | None, main_node: str | None, *, required: bool = True) -> NodeAddress:
    if nodes == 1:
        if rank or main_node:
            raise LowresError("--node-rank and --main-node are for several nodes", fix="set `nodes` in the profile")
        return NodeAddress()
    in_slurm = "SLURM_JOB_NODELIST" in os.environ
    if rank is None and in_slurm and os.environ.get("SLURM_STEP_NUM_NODES") == str(nodes):
        rank = int(os.environ["SLURM_NODEID"])
    if required and (rank is None or not (main_node or in_slurm)):
        raise LowresError(
            f"the profile has {nodes} nodes, and this launcher does not know its node rank or node 0's address",
            fix=f"add `--node-rank N --main-node HOST` on each, or use `srun --nodes={nodes} --ntasks-per-node=1`; "
            "`--set profile.nodes=1` trains here alone",
        )
    if not 0 <= (rank := rank or 0) < nodes:
        raise LowresError(f"--node-rank cannot be {rank}", fix=f"number the nodes from 0 to {nodes - 1}")
    if main_node:
        return NodeAddress(rank, *_parse_address(main_node))
    return NodeAddress(rank, *_slurm_main_node()) if in_slurm else NodeAddress(rank)


def _parse_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\w[\w.-]*)(?::(\d{1,5}))?", address)
    if not match or not 0 < (port := int(match[2] or DEFAULT_PORT)) < 2**16:
        raise LowresError(f"--main-node cannot be `{address}`", fix="write it like `gpu01` or `10.0.0.1:29600`")
    return match[1], port


def _slurm_main_node() -> tuple[str, int]:
    name = _from_scontrol("hostnames", os.environ["SLURM_JOB_NODELIST"], r"(\S+)")
    # DNS may not resolve a node's Slurm name.
    host = _from_scontrol("node", name, r"NodeAddr=(\S+)")
    # Two jobs may share a node, so the port depends on the job. It is below the kernel's ephemeral ports.
    return host, 20_000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 9_000


def _from_scontrol(kind: str, name: str, pattern: str) -> str:
    with suppress(OSError):
        done = subprocess.run(["scontrol", "show", kind, name], stdout=subprocess.PIPE, text=True, check=False)
        if not done.returncode and (match := re.search(pattern, done.stdout)):
            return match[1]
    raise LowresError(f"`scontrol show {kind} {name}` does not say where node 0 is", fix="pass --main-node HOST")
