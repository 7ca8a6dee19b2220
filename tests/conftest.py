import os
from contextlib import closing

import pytest
import torch
from hypothesis import settings

from tests.support import devices
from tests.support.ranks import Ranks

os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", MPLBACKEND="Agg", OMP_NUM_THREADS="1")
torch.set_num_threads(1)

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if {"either_path", "twin"} & set(item.fixturenames):
            item.add_marker("any_device")
    if not devices.twin:
        config.hook.pytest_deselected(items=[item for item in items if "twin" in item.fixturenames])
        items[:] = [item for item in items if "twin" not in item.fixturenames]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_leftover_settings(monkeypatch):
    """Lightning's launchers leave their port behind, which may be taken by now. tqdm cuts its line to COLUMNS."""
    for name in ("MASTER_PORT", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def two_ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def four_ranks():
    with closing(Ranks(4)) as ranks:
        yield ranks


@pytest.fixture
def either_path():
    """Has the test run on the second device as well, where ``make_trainer`` puts it. Returns the device."""
    return devices.DEVICE


@pytest.fixture
def twin():
    """The second device's module. The test runs in that device's process only."""
    yield devices.twin
    devices.twin.reset()
