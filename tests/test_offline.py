"""`lowres fetch`, against a Hub of our own on loopback."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.hub import COMMIT
from tests.support.project import FIXED, REPOSITORY, final_weights, set_flags
from tests.support.selection import slow

LOAD = "import lowres, sys; lowres.load('runs/stage').generate(sys.argv[1], '', max_new_tokens=1)"


@pytest.mark.parametrize("every_command", [False, slow(True)])
def test_after_a_fetch_nothing_asks_the_network_even_on_a_gpu(project, hub, gpu, every_command):
    environment, asked = hub
    stage = project.stage(model={"encoder": "lab/whisper", "llm": "lab/llama"}, max_steps=1)
    project.lowres("fetch", stage, env=environment)
    indexes = {path: path.stat().st_ino for path in (project.folder / "cache").rglob("*.arrow")}
    assert asked
    assert indexes
    asked.clear()
    environment |= gpu("a100-80g")
    profile = ["--profile", "1x80g", *set_flags(quantization="nf4")]
    log = project.lowres("launch", *profile, stage, env=environment).stderr
    clip, rows = project.assets / "0.wav", project.assets / "eval.jsonl"
    subprocess.run([sys.executable, "-c", LOAD, clip], cwd=project.folder, env=environment, check=True)
    assert asked == []
    assert indexes == {path: path.stat().st_ino for path in (project.folder / "cache").rglob("*.arrow")}
    others = [
        ["generate", "runs/stage", clip, "--prompt", "", "--max-new-tokens", "1"],
        ["eval", "runs/stage", "--data", rows, *profile],
        ["export", "runs/stage", "exported"],
        ["launch", "--dry-run", *profile, stage],
        ["compare", stage],
        ["data", "check", stage],
        ["estimate", "lab/llama"],
    ]
    for arguments in others * every_command:
        project.lowres(*arguments, env=environment)
        assert asked == [], arguments
    assert "step 1/1" in log
    assert "is lowered" not in log  # cuBLAS's workspace is more than this model's pass, and the card has room for both
    assert not {"\r", "\x1b"} & set(log)  # as a job's log must be


@pytest.mark.parametrize(
    ("offline", "expected"),
    [
        (False, {"gated": "it is gated.*accept its terms", "absent": "no such model", "llama@v0": "no such revision"}),
        (True, {"llama": "lowres fetch"}),
    ],
)
def test_a_model_that_cannot_be_had_gets_its_fix(hub, offline, expected):
    code = """
import sys
from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained
for name in sys.argv[1:]:
    for attempt in (Pretrained.config, Pretrained.download):
        try:
            attempt(Pretrained(f"lab/{name}", "model.llm"))
        except LowresError as error:
            print(repr(str(error)))
"""
    environment = hub[0] | {"HF_HUB_OFFLINE": str(int(offline))}
    done = subprocess.run([sys.executable, "-c", code, *expected], env=environment, capture_output=True, text=True)
    for line, pattern in zip(done.stdout.splitlines(), [it for it in expected.values() for _ in range(2)], strict=True):
        assert re.search(pattern, line)


# The Hub's client reads its variables on import, so a new Python with its own fork server gives the commands.
AFTER_MAIN_HAS_MOVED = """
import os, pathlib, subprocess, sys
from tests.support import forked
forked.install()
folder, branches, *flags = sys.argv[1:]
def lowres(*arguments, code=0):
    done = subprocess.run([sys.executable, "-m", "lowres", *arguments], cwd=folder, env=os.environ | forked.forking())
    assert done.returncode == code, arguments
launch = "launch", "--profile=cpu", *flags
lowres(*launch, "stage.yaml", "--set=max_steps=1")
pathlib.Path(folder, "branches.json").write_text(branches)
lowres(*launch, "stage.yaml", "--extend")
lowres(*launch, "stage.yaml", "--set=model.llm=lab/llama@refs/pr/1", code=2)
lowres(*launch, "stage.yaml", "--set=model.llm=lab/llama@v1")
lowres("export", "runs/stage", "exported")
for name, changes in (("next", ["--set=init_from=runs/stage"]), ("new", [])):
    lowres(*launch, "stage.yaml", *changes, f"--set=output_dir=runs/{name}", "--dry-run", f"--dump={name}")
"""


def test_a_run_keeps_to_its_commit_when_main_moves(project, hub):
    later = "1" * 40
    model = shutil.copytree(project.assets / "llama", project.folder / later / "llama") / "model.safetensors"
    save_file({name: 2 * value for name, value in load_file(model).items()}, model, {"format": "pt"})
    changes = {"max_steps": 2, "schedule": "constant"}
    project.lowres("launch", "--profile=cpu", project.stage("local", **changes), *set_flags(**FIXED))
    project.stage(model={"llm": "lab/llama"}, **changes)
    branches = json.dumps({"main": later, "refs/pr/1": later, "v1": COMMIT})
    command = [sys.executable, "-c", AFTER_MAIN_HAS_MOVED, project.folder, branches, *set_flags(**FIXED)]
    done = subprocess.run(command, cwd=REPOSITORY, env=hub[0], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "`model.llm` is lab/llama@refs/pr/1 (it was lab/llama)" in done.stderr
    assert "has finished already" in done.stderr
    torch.testing.assert_close(*(final_weights(project.folder / "runs" / name) for name in ("stage", "local")))
    original = (project.assets / "llama/model.safetensors").read_bytes()
    assert (project.folder / "exported/llm/model.safetensors").read_bytes() == original
    plans = [json.loads((project.folder / name / "plan.json").read_text()) for name in ("next", "new")]
    assert [plan["record"]["contents"]["model.llm"] for plan in plans] == [COMMIT, later]
