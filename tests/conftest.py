import os
from functools import partial

import pytest
import torch

from tests.support import forked, shipped_tasks, simulated_gpu, tiny
from tests.support.launches import Launches
from tests.support.project import Project
from tests.support.running import let_children_hear_hang_ups


def pytest_addoption(parser):
    parser.addoption(
        "--cuda", action="store_true", help="run tests/test_cuda*.py on the first GPU, not on a simulated one"
    )


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory, request):
    """No test touches the network, or the user's cache and profiles."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), XDG_CONFIG_HOME=str(home / "config"), HF_HUB_OFFLINE="1")
    # Threads gain nothing on tiny models, and spin when the machine is busy.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    let_children_hear_hang_ups()
    if not request.config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        forked.install()  # CUDA does not survive a fork


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    tiny.save_models(folder)
    tiny.save_data(folder)
    shipped_tasks.save_assets(folder)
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
    return Project(tmp_path, assets)


@pytest.fixture
def launch(project):
    return Launches(project)
