"""A Hub of our own on loopback. The repository `lab/NAME` is a folder, of a model or of a data set."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40


@contextmanager
def serving(assets, tmp_path):
    """The environment that points at it, and the requests that it has had."""
    asked = []
    (branches := tmp_path / "branches.json").write_text(json.dumps({"main": COMMIT}))

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name, *rest = urlsplit(self.path).path.partition("/lab/")[2].split("/")
            revision = unquote(rest[1]) if rest[1:] else "main"
            commits = json.loads(branches.read_text())
            self.commit = commits.get(f"{name}@{revision}") or commits.get(revision, revision)
            # A test may put a later commit into its own folder.
            folder = later if (later := tmp_path / self.commit / name).is_dir() else assets / name
            if name == "gated":
                self.answer(401, {"X-Error-Code": "GatedRepo"})
            elif not name or not folder.is_dir():
                self.answer(404, {"X-Error-Code": "RepoNotFound"})
            elif len(self.commit) != len(COMMIT):
                self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            elif rest[:1] == ["tree"]:
                files = [
                    {"type": "file", "path": str(it.relative_to(folder)), "size": it.stat().st_size, "oid": COMMIT}
                    for it in folder.rglob("*")
                    if it.is_file()
                ]
                self.answer(200, {}, json.dumps(files if len(rest) == 2 else []).encode())
            elif rest[:1] != ["resolve"]:
                siblings = [{"rfilename": it.name} for it in folder.iterdir()]
                self.answer(
                    200, {}, json.dumps({"id": f"lab/{name}", "sha": self.commit, "siblings": siblings}).encode()
                )
            elif (file := folder / unquote("/".join(rest[2:]))).is_file():
                content = file.read_bytes()
                self.answer(200, {"ETag": hashlib.sha256(content).hexdigest()}, content)
            else:
                self.answer(404, {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, headers, content=b""):
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": self.commit, "Content-Length": len(content)}).items():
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
