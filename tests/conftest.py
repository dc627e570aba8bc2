"""The fixtures import the heavy modules, because xdist starts no worker until its own process has loaded this file."""

import os
import shutil
from functools import partial

import pytest

from lowres.libraries import heavy_imports
from tests.support import forked, simulated_gpu

# These test the tracer itself.
OWN_TRACES = ("test_trace.py",)


def pytest_addoption(parser):
    parser.addoption(
        "--cuda", action="store_true", help="run tests/test_cuda*.py on the first GPU, not on a simulated one"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make is frozen, or each full garbage collection in a test would go through it."""
    with heavy_imports():
        from tests.support import shared_traces

        shared_traces.install()
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory, request):
    """No test touches the network, or the user's cache and profiles."""
    import torch

    from tests.support.running import stop_ignoring_signals

    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), XDG_CONFIG_HOME=str(home / "config"), HF_HUB_OFFLINE="1")
    # Threads gain nothing on tiny models, and spin when the machine is busy.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    stop_ignoring_signals()
    if not request.config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        forked.install()  # CUDA does not survive a fork


@pytest.fixture(scope="session")
def traces_folder(tmp_path_factory):
    """It is the same for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "traces").mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module", autouse=True)
def _shared_traces(traces_folder, request):
    os.environ[forked.TRACES_VARIABLE] = "" if request.path.name in OWN_TRACES else str(traces_folder)


@pytest.fixture
def monkeypatch(monkeypatch):
    """A test that patches anything makes its own traces, since the patch may change them."""
    monkeypatch.setenv(forked.TRACES_VARIABLE, "")
    return monkeypatch


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    from tests.support import codec_oracle, shipped_tasks, tiny, tiny_whisper

    folder = tmp_path_factory.mktemp("assets")
    tiny.save_models(folder)
    tiny.save_data(folder)
    shipped_tasks.save_assets(folder)
    codec_oracle.save_assets(folder)
    tiny_whisper.save(folder / tiny_whisper.FOLDER, encoder_layers=3)
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """Gives the variables with which a subprocess has a simulated card of the catalogue."""
    return partial(simulated_gpu.environment, folder=tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="session")
def gpu(request, simulated):
    """As `simulated`, but with --cuda the subprocess has the real card."""
    return (lambda _: {}) if request.config.getoption("--cuda") else simulated


@pytest.fixture
def project(tmp_path, assets):
    from tests.support.project import Project

    return Project(tmp_path, assets)


@pytest.fixture
def launch(project):
    from tests.support.launches import Launches

    return Launches(project)


@pytest.fixture(scope="session")
def rules(assets):
    """How the tiny LLM's rows are tokenized."""
    from tests.support.manifests import rules_of

    return rules_of(assets / "llama")


@pytest.fixture
def read(tmp_path, assets, rules):
    """Checks a manifest in a folder that has 0.wav to 3.wav. Given a text, it first writes the manifest."""
    from tests.support.manifests import check_in

    for number in range(4):
        shutil.copy(assets / f"{number}.wav", tmp_path)
    return partial(check_in, tmp_path, rules)


@pytest.fixture
def hub(assets, tmp_path):
    from tests.support.hub import serving

    with serving(assets, tmp_path) as served:
        yield served
