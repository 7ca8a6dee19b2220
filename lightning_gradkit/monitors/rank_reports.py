"""Brings the monitors' host values of all ranks together."""

from typing import TypeVar

from ..engine.collectives import gather_objects, has_ranks
from ..engine.framework import pl

_Report = TypeVar("_Report")


def gather_reports(trainer: pl.Trainer, report: _Report, across_ranks: bool) -> list[_Report]:
    """For ``collect``: every rank's report, on every rank. Unless ``across_ranks``, this rank's alone."""
    return gather_objects(report) if across_ranks and has_ranks(trainer) else [report]


def ranks_per_batch(trainer: pl.Trainer) -> int:
    """How many ranks see the same batch: more than one under tensor parallelism."""
    sampler = trainer.distributed_sampler_kwargs or {}
    return max(1, trainer.world_size // sampler.get("num_replicas", trainer.world_size))
