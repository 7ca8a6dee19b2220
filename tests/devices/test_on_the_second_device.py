"""Starts the one process in which the second device exists, and there runs every test that asks for it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning_utilities.core.imports import RequirementCache

from lightning_gradkit.core.devices import upload

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not RequirementCache("torch>=2.13"), reason="a device in Python needs torch 2.13")
def test_all_that_ask_for_it_pass():
    asks = re.compile(r"\beither_path\b|\btwin[,)]|\bany_device\b")
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if asks.search(path.read_text())]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "any_device", *files],
        cwd=ROOT,
        env={**os.environ, "GRADKIT_TEST_DEVICE": "twin"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_it_refuses_what_a_gpu_refuses(twin):
    values = torch.arange(3.0).to(twin.DEVICE)
    assert (values * torch.tensor(2.0)).tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    twin.set_rules(mps=True)
    with pytest.raises(TypeError, match="float64"):
        values.to("cpu", torch.float64)
    twin.set_rules(dead=True)
    with pytest.raises(RuntimeError, match="device-side assert"):
        values.tolist()


def test_under_the_rules_of_mps_an_upload_needs_its_source_and_ours_does_not(twin):
    twin.set_rules(mps=True)
    careless = torch.ones(2).to(twin.DEVICE, non_blocking=True)
    assert careless.tolist() != [1, 1]
    assert upload([1, 1], torch.float32, twin.DEVICE).tolist() == [1, 1]


def test_a_multi_tensor_call_counts_as_on_cuda(twin):
    tensors = [torch.ones(2, device=twin.DEVICE) for _ in range(5)]
    factors = list(torch.ones(5, device=twin.DEVICE))
    for other, launches in ((2.0, 1), (factors[0], 1), (tensors, 1), (factors, 5), (factors[0].double(), 5)):
        with twin.traced() as trace:
            torch._foreach_mul_(tensors, other)
        assert [event.kind for event in trace] == ["launch"] * launches
