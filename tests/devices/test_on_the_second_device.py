"""Starts the one process in which the second device exists, and there runs every test that asks for it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from lightning_utilities.core.imports import RequirementCache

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
