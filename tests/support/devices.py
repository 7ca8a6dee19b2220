"""The device on which this process's Trainers run: ``GRADKIT_TEST_DEVICE`` is cpu, twin, cuda or mps."""

import os

import torch

NAME = os.environ.get("GRADKIT_TEST_DEVICE", "cpu")
twin = None
if NAME == "twin":
    from tests.support import second_device as twin

DEVICE = torch.device(NAME) if NAME == "cpu" else torch.device(NAME, 0)
HAS_SPARSE = NAME in ("cpu", "cuda")


def on_device():
    """The Trainer's arguments."""
    if twin:
        return {"strategy": twin.strategy()}
    return {"accelerator": "cpu"} if NAME == "cpu" else {"accelerator": NAME, "devices": 1}
