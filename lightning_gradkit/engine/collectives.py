"""Exchanges between ranks through host memory. Call them only where all ranks are known to arrive."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..core.sharding import gather
from . import compat
from .framework import pl, warn_on_rank_zero

_TRIAL_SECONDS = 4.0
_TRIAL_SECONDS_A_RANK = 0.1
_Value = TypeVar("_Value")
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by the default group


def has_ranks(trainer: pl.Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_available() and dist.is_initialized()


def host_group(timeout: timedelta | None = None) -> dist.ProcessGroup | None:
    """A group of all ranks for host tensors and objects. None, the default group, if gloo cannot connect them all.

    NCCL would put them on the GPU and wait for it. The first call is a collective, which the coordinator makes.
    """
    world = dist.group.WORLD
    if world not in _host_groups:
        _errors_of_ranks(None)  # so that no rank's time runs out because another is late
        # A rank that fails tells nobody, and the others wait for the whole timeout. So a short one comes first.
        trial = _new_gloo_group(timedelta(seconds=_TRIAL_SECONDS + _TRIAL_SECONDS_A_RANK * dist.get_world_size()))
        if trial is not None:
            dist.destroy_process_group(trial)
        _host_groups[world] = None if trial is None else _new_gloo_group(timeout)
    return _host_groups[world]


class OwnGroup:
    """A gloo group for collectives that overlap with others, until ``undo`` closes.

    Hold this, and never the group or its work. If one of those were left as garbage, a loader's forked worker would
    collect it, and wait for ever for gloo's threads, which a fork does not have.

    Attributes:
        group: None without ranks, or if gloo cannot connect them.
        work: The latest collective, if it may not be over.
    """

    def __init__(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        is_possible = has_ranks(trainer) and host_group() is not None
        self.group = _new_gloo_group(compat.collective_timeout(trainer)) if is_possible else None
        self.work: Any = None
        if self.group is not None:
            undo.callback(self._close, dist.group.WORLD)

    def _close(self, world: Any) -> None:
        # A busy group would wait for a rank that hangs, before any emergency save. It goes with the default one.
        if self.work is not None and not self.work.is_completed():
            return
        if dist.group.WORLD is world:
            dist.destroy_process_group(self.group)
        self.work = None
        self.group = None


def _new_gloo_group(timeout: timedelta | None) -> dist.ProcessGroup | None:
    """A group on all ranks, or on none."""
    group = None
    error = None
    try:
        group = dist.new_group(backend="gloo", timeout=timeout)
        dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
    except (RuntimeError, ValueError, OSError) as failure:
        error = f"Rank {dist.get_rank()}: {failure}"
    errors = _errors_of_ranks(error)
    if not errors:
        return group
    if group is not None:
        dist.destroy_process_group(group)
    cause = min(errors, key=lambda each: "time" in each.lower())  # a rank that timed out only waited for the culprit
    warn_on_rank_zero(
        f"gloo cannot connect the ranks, so the kit's small messages go through the devices. Set "
        f"GLOO_SOCKET_IFNAME to the network interface. {cause}"
    )
    return None


def _errors_of_ranks(own: str | None) -> list[str]:
    errors: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(errors, own)
    return [each for each in errors if each is not None]


def gather_objects(value: _Value) -> list[_Value]:
    """Every rank's value, on every rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def gather_on_rank_zero(value: _Value) -> list[_Value] | None:
    """Every rank's value on rank 0, and None on the others. Rank 0's own is not copied."""
    if dist.get_rank():
        dist.gather_object(value, None, dst=0, group=host_group())
        return None
    values: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(None, values, dst=0, group=host_group())
    return [value, *values[1:]]


def value_of_rank(trainer: pl.Trainer, value: _Value, rank: int = 0) -> _Value:
    """One rank's value, on every rank."""
    if not has_ranks(trainer):
        return trainer.strategy.broadcast(value, src=rank)
    values = [value]
    dist.broadcast_object_list(values, src=rank, group=host_group())
    return values[0]


def gather_numbers(trainer: pl.Trainer, numbers: list[float]) -> list[list[float]]:
    """Every rank's numbers, on every rank. Several times quicker than objects."""
    if not has_ranks(trainer):
        return [numbers]
    group = host_group()
    own = torch.tensor(numbers, dtype=torch.float64, device="cpu" if group else trainer.strategy.root_device)
    return gather(own, group).tolist()


def on_any_rank(trainer: pl.Trainer, condition: bool) -> bool:
    return any(flag for (flag,) in gather_numbers(trainer, [float(condition)]))


class Agreement:
    """Rounds in which every rank posts a few numbers, and later reads the largest of each.

    All ranks must post equally often. A single process has nothing to post, and always reads its present numbers.
    """

    def __init__(self, trainer: pl.Trainer, undo: ExitStack, own_numbers: Callable[[], list[int]]) -> None:
        self.has_ranks = has_ranks(trainer)
        self._own_numbers = own_numbers
        self._own = OwnGroup(trainer, undo)
        self._device = trainer.strategy.root_device if self._own.group is None else torch.device("cpu")
        self._posted = torch.empty(0, device="cpu")
        self._largest: list[int] = []

    def post(self) -> None:
        if not self.has_ranks:
            return
        self.read()
        self._posted = torch.tensor(self._own_numbers(), dtype=torch.int64, device=self._device)
        self._own.work = dist.all_reduce(self._posted, dist.ReduceOp.MAX, self._own.group, async_op=True)

    def read(self) -> list[int]:
        """The result of the latest round. It waits only for a rank that has not posted yet."""
        if not self.has_ranks:
            return self._own_numbers()
        if (work := self._own.work) is not None:
            self._own.work = None
            work.wait()
            self._largest = self._posted.tolist()
        return self._largest
