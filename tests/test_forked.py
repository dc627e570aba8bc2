"""The tests' own way to start Python, against the ordinary one."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.forked import forking
from tests.support.running import are_gone

pytestmark = pytest.mark.skipif("sys.platform != 'linux' or config.getoption('--cuda')", reason="nothing is forked")

FACTS = """
import atexit, os, sys
atexit.register(print, "at exit")
print(sys.argv[1:], sys.path, __name__, os.getcwd(), os.environ["GIVEN"], os.getppid(), input())
print(os.getsid(0) == os.getpid(), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("start", "end"),
    [
        (["facts.py"], "sys.exit(3)"),
        (["-u", "-m", "facts"], "sys.exit('last words')"),
        (["-P", "-c", "exec(open('facts.py').read())"], "sys.stdout.flush(); os.kill(os.getpid(), 15)"),
    ],
)
def test_a_forked_python_has_the_same_start_and_end(tmp_path, start, end):
    (tmp_path / "facts.py").write_text(FACTS + end)
    options = {"cwd": tmp_path, "input": "typed", "capture_output": True, "text": True, "start_new_session": True}
    ordinary, forked = (
        subprocess.run([sys.executable, *start, "a b"], env=os.environ | {"GIVEN": "x=y"} | way, **options)
        for way in ({}, forking())
    )
    assert "typed" in ordinary.stdout
    assert vars(forked) == vars(ordinary)


NESTED = """
import os, subprocess, sys
seed = "import sys; print(sys.modules['torch'].initial_seed())"
for _ in range(2):
    subprocess.run([sys.executable, "-c", seed])
os.close(1)
input()
"""


def test_its_children_are_forked_too_with_seeds_of_their_own_and_a_kill_leaves_no_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NESTED], env=os.environ | forking(), **pipes) as process:
        assert int(process.stdout.readline()) != int(process.stdout.readline())
        family = psutil.Process(process.pid).children()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert family
    assert are_gone(family)
