import pytest
import torch

from tests.support import devices


@pytest.fixture(autouse=True, params=["cuda rules", "mps rules"] if devices.twin else [devices.NAME])
def is_like_mps(request, tmp_path, monkeypatch):
    """Each check runs in an empty folder, and on the second device under both sets of rules."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    if devices.twin:
        devices.twin.set_rules(mps=request.param == "mps rules")
        request.addfinalizer(devices.twin.reset)
    return request.param.startswith("mps")
