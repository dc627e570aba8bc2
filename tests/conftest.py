import os

import pytest
import torch

from tests.support import shipped_tasks, tiny
from tests.support.project import Project


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run tests/test_cuda.py on the first GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory, request):
    """No test touches the network, or the user's cache and profiles."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), XDG_CONFIG_HOME=str(home / "config"), HF_HUB_OFFLINE="1")
    # Threads gain nothing on tiny models, and spin when the machine is busy.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if not request.config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    tiny.save_models(folder)
    tiny.save_data(folder)
    shipped_tasks.save_assets(folder)
    return folder


@pytest.fixture
def project(tmp_path, assets):
    return Project(tmp_path, assets)
