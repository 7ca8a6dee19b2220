"""Watches one training loader without changing what it yields."""

import operator
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from types import GeneratorType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..engine.patches import shadow
from . import compat_loader
from .fingerprint import BatchFingerprint
from .orders import Orders, Saved
from .random_streams import GLOBAL_STREAMS, States, Streams, drawn, torch_generator
from .worker_streams import Tagged, WorkerLog, WorkerProbe

_KEPT_DRAWS = 32  # the state is kept for this many of a pass's first fetches that drew, and of its latest
_KEPT_SNAPSHOTS = 2  # a resume reads the last batch again, and Lightning may have read one ahead


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


@dataclass
class Pass:
    """One ``iter(loader)``.

    It can be repeated from the random state at its start and before the fetches that drew from it, since the
    model draws from the same streams in between.
    """

    start: States = field(default_factory=dict)
    orders: Saved = field(default_factory=dict)
    reuses_workers: bool = False
    count: int = 0
    ended: bool = False
    drew_late: bool = False  # from a global stream, after the first fetch
    draws: dict[int, States] = field(default_factory=dict)  # by the number of batches before
    snapshots: dict[int, Any] = field(default_factory=dict)  # the loader's own state, likewise
    last_batch: BatchFingerprint = field(default_factory=BatchFingerprint)

    def note_draw(self, states: States) -> None:
        self.draws[self.count] = states
        if len(self.draws) > 2 * _KEPT_DRAWS:
            del self.draws[next(islice(self.draws, _KEPT_DRAWS, None))]

    def note_snapshot(self, snapshot: Any, kept: int) -> None:
        """The one from the start of the pass stays."""
        self.snapshots[self.count] = snapshot
        if self.count > kept:
            self.snapshots.pop(self.count - kept, None)


class LoaderTap:
    """Stands between Lightning and a loader. ``FastForward`` brings it back to a position that it recorded."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_standard = compat_loader.is_standard(loader)
        self.workers = loader.num_workers if self.is_standard else 0
        dataset = loader.dataset if self.is_standard else None
        self.is_indexed = self.is_standard and not isinstance(dataset, IterableDataset)
        self.knows_its_position = is_stateful(loader) and (not self.is_standard or is_stateful(dataset))
        self.is_litdata = compat_loader.is_litdata(loader)
        # How many batches its workers make in turn. litdata's are not ours to watch.
        self.round = max(loader.num_workers if self.is_litdata else self.workers, 1)
        self.streams = Streams(loader)
        self.orders = Orders(None if self.knows_its_position else loader, self.is_indexed)
        self.parked = False  # a resume is due: Lightning's own iter() must not start the loader
        self.looks_ahead = False
        self.handed = 0
        self.after_fetch: States = {}
        self.held: list[Any] = []
        self.source: Iterator = iter(())
        self.current = Pass()
        self.worker_log = WorkerLog()
        self.worker_birth: States = {}  # the streams from which the running workers were seeded
        self.carried: dict[str, Any] | None = None  # the stored state of a pass that was over, until the next
        self._seed_source: bytes | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer gets the loader itself."""
        return operator.getitem, ((self.loader,), 0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "LoaderTap":
        if self.parked:
            return self
        compat_loader.begin_next_pass(self.loader)
        self.streams = Streams(self.loader)
        new = Pass(self.streams.read(), self.orders.read())
        if compat_loader.has_live_workers(self.loader):
            self.worker_log.new_pass(self._is_drained())
            new.reuses_workers = True
            self.current = new
            self.source = iter(self.loader)
        elif self.carried and self.carried["persistent"] and self._has_persistent_workers():
            self.worker_log.new_pass(self.carried["drained"])
            new.reuses_workers = True
            self.open(new, self.worker_birth, self.worker_log.latest)
        else:
            self.worker_log = WorkerLog()
            self.open(new, new.start, {})
        return self

    def __next__(self) -> Any:
        if self.held:
            batch = self.held.pop(0)
        elif self.parked:
            raise StopIteration
        else:
            batch = self.fetch()
        self.handed += 1
        return batch

    def close(self) -> None:
        self.source = iter(())
        self.held = []
        self.current.last_batch = BatchFingerprint()

    def state(self, finished: bool) -> dict[str, Any]:
        """The position in this pass, which is ``finished`` if Lightning will take no more batches from it."""
        if self.carried is not None:
            return self.carried
        current = self.current
        snapshots = dict(current.snapshots)
        # Lightning reads an unsized loader one batch ahead, so its present state is one batch too late.
        if self.knows_its_position and not (snapshots and self.looks_ahead):
            snapshots[current.count] = deepcopy(self.loader.state_dict())
        return {
            "count": current.count,
            "ended": current.ended,
            "drained": self._is_drained(),
            "start": current.start,
            "orders": current.orders,
            "final_orders": self.orders.read() if finished else {},
            "draws": dict(current.draws),
            "drew_late": current.drew_late,
            "checksums": current.last_batch.checksums(),
            "workers": self.workers,
            "persistent": self._has_persistent_workers(),
            "reused": current.reuses_workers,
            "birth": self.worker_birth,
            "log": self.worker_log.state(),
            "native": list(snapshots.items()),
        }

    def open(self, new: Pass, birth: States, workers: dict[int, States], skip: int = 0) -> None:
        """Start a pass with these states of the workers, leaving out its first ``skip`` batches of indices."""
        self.current = new
        self.carried = None
        self.worker_birth = birth
        self._seed_source = None
        self.streams.write(birth if new.reuses_workers and self.workers else new.start)
        if not self.workers:
            self.source = iter(self.loader)
            return

        def start_sampler(sampler: Any) -> Iterator:
            if new.reuses_workers:
                self.streams.write(new.start)
            indices = iter(sampler)
            deque(islice(indices, skip), maxlen=0)
            return indices

        probe = WorkerProbe(self.loader.worker_init_fn, self.loader.collate_fn, workers)
        late = start_sampler if (new.reuses_workers or skip) and not self.knows_its_position else None
        self.source = compat_loader.start_workers(self.loader, probe, self._receive, late, skip)

    def seed_workers_from(self, states: States) -> None:
        """A DataLoader whose ``__iter__`` is a generator draws its workers' seed only at the first fetch.

        In the middle of a pass the stopped run drew none, so that draw is made from a copy of the stream.
        """
        if isinstance(self.loader, DataLoader) and isinstance(self.source, GeneratorType):
            self._seed_source = states.get("torch" if self.loader.generator is None else ".generator")

    def fetch(self) -> Any:
        current = self.current
        takes_snapshot = self.knows_its_position and (self.looks_ahead or self.is_litdata)
        snapshot = deepcopy(self.loader.state_dict()) if takes_snapshot else None
        before = self.streams.read()
        try:
            batch = next(self.source) if self._seed_source is None else self._first_after_jump(self._seed_source)
        except StopIteration:
            current.ended = True
            raise
        finally:
            self.after_fetch = self.streams.read()
        names = drawn(before, self.after_fetch)
        if current.count == 0:
            current.note_draw(before)
        elif names:
            current.note_draw({name: before[name] for name in names})
            current.drew_late |= any(name in GLOBAL_STREAMS for name in names)
        if takes_snapshot:
            current.note_snapshot(snapshot, _KEPT_SNAPSHOTS + self.round - 1)
        current.count += 1
        current.last_batch = BatchFingerprint(batch)
        return batch

    def _first_after_jump(self, seed_source: bytes) -> Any:
        self._seed_source = None
        with ExitStack() as undo:
            shadow(undo, self.loader, "generator", torch_generator(seed_source))
            return next(self.source)

    def _receive(self, data: Any) -> Any:
        return self.worker_log.take(self.current.count, data) if isinstance(data, Tagged) else data

    def _has_persistent_workers(self) -> bool:
        return bool(self.workers and self.loader.persistent_workers)

    def _is_drained(self) -> bool:
        return self.current.ended or self.current.count == length_of(self.loader)


class StatefulTap(LoaderTap):
    """Leaves the loader's own state in the checkpoint, so that it also resumes without the kit."""

    _given: Any = None

    def state_dict(self) -> Any:
        # An idle StatefulDataLoader would start a pass to answer.
        idle = self.parked or self.carried is not None
        return (self._given or {}) if idle else self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._given = state
        if not self.parked:
            self.loader.load_state_dict(state)


def tap(loader: Any) -> LoaderTap:
    return (StatefulTap if is_stateful(loader) else LoaderTap)(loader)
