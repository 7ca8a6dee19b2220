"""Brings the monitors' host values of all ranks together."""

from typing import Any, TypeVar

import torch.distributed as dist

from ..engine.collectives import has_ranks
from ..engine.framework import pl

_Report = TypeVar("_Report")


def gather_reports(trainer: pl.Trainer, report: _Report, across_ranks: bool = True) -> list[_Report]:
    """Every rank's report, on every rank. They may differ in keys and size. Else this rank's alone."""
    if not (across_ranks and has_ranks(trainer)):
        return [report]
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    return reports


def ranks_per_batch(trainer: pl.Trainer) -> int:
    """How many ranks see the same batch: more than one under tensor parallelism."""
    sampler = trainer.distributed_sampler_kwargs or {}
    return max(1, trainer.world_size // sampler.get("num_replicas", trainer.world_size))
