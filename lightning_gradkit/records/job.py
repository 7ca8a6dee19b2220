"""What the outputs say about the job and its ranks."""

import os
import platform
from typing import Any

import torch

from .. import __version__
from ..engine.callback import KitCallback
from ..engine.coordinator import members_of
from ..engine.framework import pl

# Named one by one: the rest of the environment may hold secrets.
_SLURM_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_PARTITION",
    "SLURM_CLUSTER_NAME",
)


def describe_job(trainer: pl.Trainer) -> dict[str, Any]:
    """Versions, layout and scheduler ids, as primitives."""
    device = trainer.strategy.root_device
    job = {
        "gradkit_version": __version__,
        "lightning_version": pl.__version__,
        "torch_version": str(torch.__version__),
        "python_version": platform.python_version(),
        "host": platform.node(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "world_size": trainer.world_size,
        "num_nodes": trainer.num_nodes,
        "strategy": type(trainer.strategy).__name__,
        "precision": str(trainer.precision),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
    }
    return job | {name.lower(): os.environ[name] for name in _SLURM_VARIABLES if name in os.environ}


def rank_table(trainer: pl.Trainer) -> dict[str, list[float]]:
    """The monitors' latest per-rank tables side by side: column -> one value per rank. For rank 0."""
    return {
        column: list(values)
        for callback in members_of(trainer, KitCallback)
        for column, values in getattr(callback, "rank_table", {}).items()
    }
