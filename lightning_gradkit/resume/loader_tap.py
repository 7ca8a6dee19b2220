"""Watches one training loader without changing what it yields."""

import operator
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..core.compat import write_count
from ..core.nested import leaves
from ..core.sample import is_readable, spread
from ..engine.framework import pl
from . import compat
from .orders import Orders, Saved
from .streams import GLOBAL_STREAMS, States, Streams, Tagged, WorkerLog, WorkerProbe, drawn

_MAX_LEAVES = 16  # of a batch
_MAX_DEPTH = 4
_BATCH_ENTRIES = 2**15  # read from each of its tensors
_KEPT_DRAWS = 32  # the state is kept for this many of a pass's first fetches that drew, and of its latest
_KEPT_SNAPSHOTS = 2  # a resume reads the last batch again, and Lightning may have read one ahead


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class BatchFingerprint:
    """Holds a batch's leaves, and reads them only when a checkpoint asks."""

    def __init__(self, batch: Any = None) -> None:
        found = (leaf for _, leaf in leaves(batch, children=_parts_of, max_depth=_MAX_DEPTH, max_items=_MAX_LEAVES))
        usable = (
            each for each in found if not isinstance(each, Tensor) or (is_readable(each) and not each.is_inference())
        )
        self._leaves = [(leaf, _edits(leaf)) for leaf in islice(usable, _MAX_LEAVES)]

    def checksums(self, whole: bool = False) -> list[int | None]:
        """One per leaf. None for a tensor that the training step has changed in place."""
        return [_checksum(leaf, whole) if _edits(leaf) == edits else None for leaf, edits in self._leaves]

    def matches(self, expected: list[int | None]) -> bool:
        # Version 1 of the stored state has checksums of whole tensors.
        return any(_agree(self.checksums(whole), expected) for whole in (False, True))


def _edits(leaf: Any) -> int:
    return write_count(leaf) if isinstance(leaf, Tensor) else 0


def _agree(found: list[int | None], expected: list[int | None]) -> bool:
    if len(found) != len(expected):
        return False
    return all(theirs is None or ours == theirs for ours, theirs in zip(found, expected, strict=True))


def _parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, (Tensor, str, int, float)):
        return None
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    return (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items()


def _checksum(leaf: Any, whole: bool) -> int:
    if not isinstance(leaf, Tensor):
        return zlib.crc32(repr(leaf).encode())
    if not leaf.numel():
        return 0
    entries = leaf.detach() if whole else spread(leaf.detach(), _BATCH_ENTRIES)
    flat = torch.empty(entries.shape, dtype=entries.dtype, device="cpu").copy_(entries).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


@dataclass
class Pass:
    """One ``iter(loader)``. A checkpoint stores it under these names.

    It can be repeated from the random state at its start and before the fetches that drew from it, since the
    model draws from the same streams in between.
    """

    start: States = field(default_factory=dict)
    orders: Saved = field(default_factory=dict)  # at the start
    reused: bool = False  # whether it has the workers of the pass before
    birth: States = field(default_factory=dict)  # the streams from which its workers were seeded
    log: WorkerLog = field(default_factory=WorkerLog)
    count: int = 0
    ended: bool = False
    drew_late: bool = False  # from a global stream, after the first fetch
    draws: dict[int, States] = field(default_factory=dict)  # by the number of batches before
    native: dict[int, Any] = field(default_factory=dict)  # the loader's own state, likewise
    # These are filled in for a checkpoint.
    drained: bool = False
    final_orders: Saved = field(default_factory=dict)
    checksums: list[int | None] = field(default_factory=list)  # of the last batch
    workers: int = 0
    persistent: bool = False

    def note_draws(self, before: States, after: States) -> None:
        names = drawn(before, after)
        if self.count == 0:
            self.draws[0] = before
        elif names:
            self.draws[self.count] = {name: before[name] for name in names}
            self.drew_late |= any(name in GLOBAL_STREAMS for name in names)
        if len(self.draws) > 2 * _KEPT_DRAWS:
            del self.draws[next(islice(self.draws, _KEPT_DRAWS, None))]

    def note_snapshot(self, snapshot: Any, kept: int) -> None:
        """The one from the start of the pass stays."""
        self.native[self.count] = snapshot
        if self.count > kept:
            self.native.pop(self.count - kept, None)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Pass":
        return cls(**{**state, "log": WorkerLog(**state["log"]), "native": dict(state["native"])})

    def state(self) -> dict[str, Any]:
        return {**vars(self), "log": asdict(self.log), "native": list(self.native.items()), "draws": dict(self.draws)}


class LoaderTap:
    """Stands between Lightning and a loader. ``FastForward`` brings it back to a position that it recorded."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.is_standard = compat.is_standard(loader)
        self.workers = loader.num_workers if self.is_standard else 0
        dataset = loader.dataset if self.is_standard else None
        self.is_indexed = self.is_standard and not isinstance(dataset, IterableDataset)
        self.knows_its_position = is_stateful(loader) and (not self.is_standard or is_stateful(dataset))
        self.is_litdata = compat.is_litdata(loader)
        # How many batches its workers make in turn. litdata's are not ours to watch.
        self.round = max(loader.num_workers if self.is_litdata else self.workers, 1)
        self.streams = Streams(loader)
        is_black_box = self.knows_its_position and not self.is_standard
        self.orders = Orders(None if is_black_box else loader, self.is_indexed, not self.knows_its_position)
        self.looks_ahead = False  # Lightning reads one batch ahead if any loader has no length

        self.current = Pass()
        self.source: Iterator = iter(())
        self.last_batch = BatchFingerprint()
        self.handed = 0  # batches, in all passes
        self.after_fetch: States = {}
        self.lost_workers = False
        self._has_fetched = False

        # A resume sets these.
        self.is_paused = False  # Lightning's own iter() must not start the loader
        self.queue: list[Any] = []  # batches that the stopped run had fetched, and not trained on
        self.is_idle = False  # ``current`` is the stopped run's last pass, which was over
        self.jumped_to = 0  # in this pass, through the loader's own state
        self._rest_after_jump: int | None = None  # the batches that the pass before had left after its jump

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer gets the loader itself."""
        return operator.getitem, ((self.loader,), 0)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def length(self) -> int | None:
        """For the kit's own questions. A bucketing sampler may shuffle to count, and the run must not notice."""
        before = self.streams.read()
        length = pl.utilities.data.sized_len(self.loader)
        self.streams.write(before)
        return length

    def __iter__(self) -> "LoaderTap":
        if self.is_paused:
            return self
        last = self.current
        had_workers = self.is_idle and last.persistent and self._has_persistent_workers()
        reused = had_workers or compat.has_live_workers(self.loader)
        compat.begin_next_pass(self.loader)
        if self.jumped_to:
            compat.forget_loaded_state(self.loader)
        self._rest_after_jump = last.count - self.jumped_to if self.jumped_to else None
        self.streams = Streams(self.loader)
        start = self.streams.read()
        log = last.log.for_next_pass(self._is_drained()) if reused else WorkerLog()
        self.open(Pass(start, self.orders.read(), reused, last.birth if reused else start, log), log.latest)
        return self

    def __next__(self) -> Any:
        if self.queue:
            batch = self.queue.pop(0)
        elif self.is_paused:
            raise StopIteration
        else:
            batch = self.fetch()
        self.handed += 1
        return batch

    def open(self, new: Pass, workers: dict[int, States], skip: int = 0) -> None:
        """Start a pass. New workers get these states, and leave out the first ``skip`` batches of indices."""
        self.current = new
        self.last_batch = BatchFingerprint()
        self.is_idle = False
        self.jumped_to = 0
        if not self.workers:
            self.streams.write(new.start)
            settings = self.orders.settings(unchanged_too=True)
            self.source = iter(self.loader)
            self.orders.ignore_changes_since(settings, numbers_too=False)
        elif compat.has_live_workers(self.loader):
            self.source = iter(self.loader)
        else:
            self._start_workers(new, workers, skip)

    def _start_workers(self, new: Pass, workers: dict[int, States], skip: int) -> None:
        """In place of persistent ones, they are seeded as those were, and the sampler as at the pass's start."""

        def start_sampler(sampler: Any) -> Iterator:
            if new.reused:
                self.streams.write(new.start)
            indices = iter(sampler)
            deque(islice(indices, skip), maxlen=0)
            return indices

        self.streams.write(new.birth if new.reused else new.start)
        probe = WorkerProbe(self.loader.worker_init_fn, self.loader.collate_fn, workers)
        late = start_sampler if (new.reused or skip) and not self.knows_its_position else None
        self.source = compat.start_workers(self.loader, probe, self._receive, late, skip)
        if new.reused and late is None:
            self.streams.write(new.start)

    def _receive(self, data: Any) -> Any:
        return self.current.log.take(self.current.count, data) if isinstance(data, Tagged) else data

    def fetch(self) -> Any:
        current = self.current
        is_stream = self.is_litdata or (self.is_standard and not self.is_indexed)
        takes_snapshot = self.knows_its_position and (self.looks_ahead or is_stream)
        snapshot = deepcopy(self.loader.state_dict()) if takes_snapshot else None
        settings = None if self._has_fetched else self.orders.settings(unchanged_too=True)
        before = self.streams.read()
        try:
            batch = next(self.source)
        except StopIteration:
            current.ended = True
            raise
        except Exception:
            if self.workers:  # as when a signal has killed them. The batch's start is still a sound point.
                self.streams.write(before)
                self.lost_workers = True
            raise
        finally:
            self.after_fetch = self.streams.read()
        self._has_fetched = True
        if settings is not None:
            self.orders.ignore_changes_since(settings, numbers_too=self.is_indexed or self.knows_its_position)
        current.note_draws(before, self.after_fetch)
        if takes_snapshot:
            current.note_snapshot(snapshot, _KEPT_SNAPSHOTS + self.round - 1)
        current.count += 1
        self.last_batch = BatchFingerprint(batch)
        return batch

    def state(self, finished: bool) -> dict[str, Any]:
        """The position in this pass, which is ``finished`` if Lightning will take no more batches from it."""
        current = self.current
        if self.is_idle:
            return current.state()
        native = dict(current.native)
        # With the look ahead, the loader's present state is one batch too late.
        if self.knows_its_position and not (native and self.looks_ahead):
            native[current.count] = deepcopy(self.loader.state_dict())
        return replace(
            current,
            native=native,
            drained=self._is_drained(),
            final_orders=self.orders.read() if finished else self.orders.settings(),
            checksums=self.last_batch.checksums(),
            workers=self.workers,
            persistent=self._has_persistent_workers(),
        ).state()

    def jumped_again(self) -> bool:
        """At the end of a pass: whether it was just as short as the rest of the pass that was resumed."""
        return self.current.ended and self.current.count == self._rest_after_jump

    def close(self) -> None:
        self.source = iter(())
        self.queue = []
        self.last_batch = BatchFingerprint()

    def _has_persistent_workers(self) -> bool:
        return bool(self.workers and self.loader.persistent_workers)

    def _is_drained(self) -> bool:
        return self.current.ended or self.current.count == self.length


class StatefulTap(LoaderTap):
    """Leaves the loader's own state in the checkpoint, so that it also resumes without the kit."""

    _given: Any = None

    def state_dict(self) -> Any:
        # An idle StatefulDataLoader would start a pass to answer.
        idle = self.is_paused or self.is_idle
        return (self._given or {}) if idle else self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._given = state
        if not self.is_paused:
            self.loader.load_state_dict(state)


def tap(loader: Any) -> LoaderTap:
    return (StatefulTap if is_stateful(loader) else LoaderTap)(loader)
