"""Start Python by forking a server that has imported the libraries, which takes seconds each time.

`subprocess` does so for a child that has the variables of `forking()`, and the child hands them on: so the launcher,
`accelerate launch` and every worker are forked. Each is a true child of the process that asked for it, with its own
arguments, environment, pipes, signals and exit code, and none has done anything but load modules before.

A forked process cannot show what is imported and when, what the libraries make of a variable as they are imported, or
a crash as they are unloaded. Ranks also share one seed for string hashes. Tests of those things leave `forking()` out.
"""

import atexit
import ctypes
import importlib
import json
import os
import runpy
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
import weakref
from pathlib import Path

from tests.support.simulated_gpu import CARD_VARIABLE

_VARIABLE = "FORK_FROM_LOADED_LIBRARIES"
TRACES_VARIABLE = "FOLDER_OF_SHARED_TRACES"
_WITH_LOWRES, _WITHOUT_LOWRES = "with lowres", "without lowres"
_LIBRARIES = [
    *("accelerate.commands.accelerate_cli", "peft", "bitsandbytes"),
    *("transformers.models.llama.modeling_llama", "transformers.models.whisper.modeling_whisper"),
    # The libraries import these only as they need them, which nearly every launch does.
    *("peft.tuners.lora.bnb", "torch.distributed.run", "numpy.ma", "rich._emoji_codes"),
]
_DEEPSPEED = [
    *("deepspeed.runtime.engine", "deepspeed.runtime.zero.muon.muon_optimizer"),
    *("deepspeed.module_inject.auto_ep_config", "deepspeed.module_inject.auto_ep_layer"),
]
_LOWRES = [
    *("lowres.cli.app", "lowres.launch.planning", "lowres.plan.planner", "lowres.train.stage_run"),
    *("lowres.tasks.audio_llm.task", "lowres.tasks.user.adapter"),
]
_ACCELERATE = str(Path(sysconfig.get_path("scripts"), "accelerate"))
_PR_SET_CHILD_SUBREAPER = 36

_fork_exec = subprocess._fork_exec
_servers = {}  # their sockets, by what they have imported
_lock = threading.Lock()


def forking(lowres=True):
    """With `lowres=False` only the libraries are loaded, so each process imports the lowres that is on its own path."""
    return {_VARIABLE: _WITH_LOWRES if lowres else _WITHOUT_LOWRES}


def install():
    """Without this, as on other systems than Linux, every process starts from nothing."""
    if sys.platform == "linux":
        subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = _start, False


def _start(*given):
    """Takes the place of the call with which Popen gets its child."""
    command, _, _, _, cwd, pairs, stdin, _, _, stdout, _, stderr, _, _, _, new_session, *_ = given
    environment = dict(os.environ if pairs is None else (os.fsdecode(pair).split("=", 1) for pair in pairs))
    arguments = _VARIABLE in environment and _python_arguments([os.fsdecode(word) for word in command])
    if not arguments:
        return _fork_exec(*given)
    request = [arguments, environment, os.fsdecode(Path(cwd or "").absolute()), new_session]
    streams = [own if own >= 0 else inherited for inherited, own in enumerate((stdin, stdout, stderr))]
    with _lock:
        if (kind := (_card(environment), environment[_VARIABLE])) not in _servers:
            _servers[kind] = _start_server(environment)
        # The server leaves the new process an orphan, and Linux gives orphans to an ancestor that asks for them.
        _adopt_orphans(True)
        try:
            socket.send_fds(_servers[kind], [json.dumps(request).encode()], streams)
            return int(_servers[kind].recv(32))
        finally:
            _adopt_orphans(False)


def _python_arguments(command):
    """None for another program, or for a Python with options that only its start can obey."""
    if command[0] == _ACCELERATE:
        return command
    if command[0] != sys.executable:
        return None
    arguments = command[2:] if command[1] == "-u" else command[1:]  # the server is unbuffered
    first = arguments[arguments[0] == "-P"]
    return arguments if first in ("-m", "-c") or not first.startswith("-") else None


def _card(environment):
    return environment.get(CARD_VARIABLE) if environment.get("CUDA_VISIBLE_DEVICES") else None


def _adopt_orphans(adopt):
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt)):
        raise OSError("this kernel does not let a process adopt its descendants")


def _start_server(environment):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-u", "-c", f"from {__name__} import serve; serve({environment[_VARIABLE]!r})"]
    from_nothing = {name: value for name, value in environment.items() if name != _VARIABLE}
    if environment[_VARIABLE] == _WITHOUT_LOWRES:
        from_nothing.pop("PYTHONPATH", None)  # it is for the children, and may hold another lowres
    # A pipe, since Python's streams remember whether they can seek, and a pipe allows the least.
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=from_nothing, text=True, **pipes)
    theirs.close()
    with server.stdout as output:
        complaints = output.read()  # it closes its streams once it is ready
    assert "Traceback" not in complaints, complaints
    threading.Thread(target=server.wait, daemon=True).start()
    return ours


def _load(card, contents):
    from lowres.libraries import built_in_kernels_only, heavy_imports

    with built_in_kernels_only(), heavy_imports():
        for name in _LIBRARIES + _DEEPSPEED * (not card) + _LOWRES * (contents == _WITH_LOWRES):
            importlib.import_module(name)
        # transformers compiles this table of patterns as it loads its first model.
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
        if contents == _WITH_LOWRES:
            importlib.import_module("tests.support.shared_traces").install()
    if contents == _WITHOUT_LOWRES:
        for name in [name for name in sys.modules if name.partition(".")[0] == "lowres"]:
            del sys.modules[name]
    # torch unregisters its operators one by one at exit, which would be much of a short process's life.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False


def serve(contents):
    kind = _card(os.environ), contents
    _load(*kind)
    install()
    own_paths = sys.path[1 + len(_python_path()) :]
    requests = socket.socket(fileno=os.dup(0))
    while True:
        arguments, environment, cwd, new_session = _fork_for_each(requests)
        if new_session:
            os.setsid()
        # A process can only adopt its own descendants, so it needs its own server: a copy of itself, made now.
        _servers[kind], requests = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            requests.close()
            _settle_in(environment, cwd, own_paths)
            _end(_run(arguments))
        _servers.pop(kind).close()


def _fork_for_each(requests):
    """Returns only in a new process, with its request. The server ends when its owner does, however that ends."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    _take_streams([os.open(os.devnull, os.O_RDWR) for _ in range(3)])
    while True:
        request, streams, _, _ = socket.recv_fds(requests, 2**20, 3)
        if not request:
            os._exit(0)
        reading, writing = os.pipe()
        if not (go_between := os.fork()):
            go_between = os.getpid()
            if pid := os.fork():
                os.write(writing, str(pid).encode())
                os._exit(0)
            for descriptor in (requests.detach(), reading, writing):
                os.close(descriptor)
            _take_streams(streams)
            while os.getppid() == go_between:
                time.sleep(0.001)
            return json.loads(request)
        os.waitpid(go_between, 0)
        for descriptor in (*streams, writing):
            os.close(descriptor)
        requests.send(os.read(reading, 32), socket.MSG_NOSIGNAL)
        os.close(reading)


def _take_streams(descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _python_path():
    return list(dict.fromkeys(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))


def _settle_in(environment, cwd, own_paths):
    """As Python's own start would."""
    import numpy as np
    import torch

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    sys.path[:] = [*_python_path(), *own_paths]
    importlib.invalidate_caches()
    sys.modules.pop("sitecustomize", None)  # the server has that of the test which started it
    site.execsitecustomize()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _run(arguments):
    """Gives the exit code."""
    safe_path = arguments[0] == "-P"
    first, *rest = arguments[safe_path:]
    if not safe_path:
        sys.path.insert(0, {"-m": str(Path.cwd()), "-c": ""}.get(first, str(Path(first).resolve().parent)))
    sys.argv = [first, *(rest[1:] if first in ("-m", "-c") else rest)]
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _end(code):
    """As Python's own end would, but for unloading the modules, which takes longer than most of these processes."""
    if code and "RANK" in os.environ:
        sys.exit(code)  # a failed rank takes its usual time, since its peers and torchrun race to react
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)
