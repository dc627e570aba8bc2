"""`lowres fetch`, against a Hub of our own on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support.project import set_flags
from tests.support.selection import slow

COMMIT = "0" * 40


@pytest.fixture
def hub(assets, tmp_path):
    """The environment that points at it, and the requests that it has had."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name, *rest = urlsplit(self.path).path.partition("/lab/")[2].split("/")
            folder = assets / name
            if name == "gated":
                self.answer(401, {"X-Error-Code": "GatedRepo"})
            elif not name or not folder.is_dir():
                self.answer(404, {"X-Error-Code": "RepoNotFound"})
            elif rest[:1] == ["tree"]:
                files = [
                    {"type": "file", "path": it.name, "size": it.stat().st_size, "oid": COMMIT}
                    for it in folder.iterdir()
                ]
                self.answer(200, {}, json.dumps(files if len(rest) == 2 else []).encode())
            elif rest[:1] != ["resolve"]:
                siblings = [{"rfilename": it.name} for it in folder.iterdir()]
                self.answer(200, {}, json.dumps({"id": f"lab/{name}", "sha": COMMIT, "siblings": siblings}).encode())
            elif (folder / rest[-1]).is_file():
                content = (folder / rest[-1]).read_bytes()
                self.answer(200, {"ETag": hashlib.sha256(content).hexdigest()}, content)
            else:
                self.answer(404, {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, headers, content=b""):
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        yield environment | own | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}, asked
        server.shutdown()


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
    ("name", "offline", "expected"),
    [
        ("gated", False, "(?s)it is gated.*accept its terms"),
        ("absent", False, "no such model"),
        ("llama", True, "lowres fetch"),
    ],
)
def test_a_model_that_cannot_be_had_gets_its_fix(hub, name, offline, expected):
    code = f"""
from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained
for attempt in (Pretrained.config, Pretrained.download):
    try:
        attempt(Pretrained("lab/{name}", "model.llm"))
    except LowresError as error:
        print(repr(str(error)))
"""
    environment = hub[0] | {"HF_HUB_OFFLINE": str(int(offline))}
    lines = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    ).stdout.splitlines()
    assert [bool(re.search(expected, line)) for line in lines] == [True, True], lines
