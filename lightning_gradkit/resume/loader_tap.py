"""Watches one training loader without changing what it yields, and brings it back to a recorded position."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from . import compat_loader
from .fingerprint import Fingerprint
from .random_streams import GLOBAL_STREAMS, States, Streams, drawn
from .worker_streams import Tagged, WorkerLog, WorkerProbe

Progress = Callable[[range], Iterable[int]]
_KEPT_DRAWS = 32  # the state is kept for this many of a pass's first fetches that drew, and of its latest


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class LoaderTap:
    """Stands between Lightning and a loader.

    A *pass* is one ``iter(loader)``. It can be repeated from the random state at its start and before the
    fetches that drew from it, since the model draws from the same streams in between.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.streams = Streams(loader)
        self.parked = False  # a resume is due: Lightning's own iter() must not start the loader
        self.looks_ahead = False
        self.handed = 0
        self.after_fetch: States = {}
        self.held: list[Any] = []
        self._standard = compat_loader.is_standard(loader)
        self.workers = loader.num_workers if self._standard else 0
        dataset = loader.dataset if self._standard else None
        self._indexed = self._standard and not isinstance(dataset, IterableDataset)
        self._native = is_stateful(loader) and (not self._standard or is_stateful(dataset))
        self._source: Iterator = iter(())
        self._log = WorkerLog()
        self._birth: States = {}
        self._carried: dict[str, Any] | None = None
        self._first_draws: list[tuple[int, States]]
        self._last_draws: deque[tuple[int, States]]
        self._begin({})

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "LoaderTap":
        if self.parked:
            return self
        self.streams = Streams(self.loader)
        now, carried = self.streams.read(), self._carried
        if compat_loader.has_live_workers(self.loader):
            self._log.new_pass(self._is_drained())
            self._begin(now, reused=True)
            self._source = iter(self.loader)
        elif carried and carried["persistent"] and self.workers and self.loader.persistent_workers:
            self._log.new_pass(carried["drained"])
            self._open(now, self._birth, self._log.latest, reused=True)
        else:
            self._log = WorkerLog()
            self._open(now, now, {})
        return self

    def __next__(self) -> Any:
        if self.held:
            batch = self.held.pop(0)
        elif self.parked:
            raise StopIteration
        else:
            batch = self._fetch()
        self.handed += 1
        return batch

    def close(self) -> None:
        self._source, self.held, self._print = iter(()), [], Fingerprint(None)

    def state(self) -> dict[str, Any]:
        if self._carried is not None:
            return self._carried
        native = list(self._snapshots)
        if self._native and not native:
            native = [(self._count, deepcopy(self.loader.state_dict()))]
        return {
            "count": self._count,
            "ended": self._ended,
            "drained": self._is_drained(),
            "start": self._start,
            "draws": dict([*self._first_draws, *self._last_draws]),
            "drew_late": self._drew_late,
            "checksums": self._print.checksums(),
            "workers": self.workers,
            "persistent": bool(self.workers and self.loader.persistent_workers),
            "reused": self._reused,
            "birth": self._birth,
            "log": self._log.state(),
            "native": native,
        }

    def restore(
        self, state: dict[str, Any], keep: int, mode: str, progress: Progress, needed: bool
    ) -> tuple[list[Any], list[str]]:
        """Return to the position. Gives the last ``keep`` batches again, and why it is not exact, if so.

        A pass that is not ``needed`` is over: only persistent workers go on from it.
        """
        self.close()
        compat_loader.drop_iterator(self.loader)
        self.streams = Streams(self.loader)
        log = WorkerLog(state["log"])
        problems = self._known_problems(state, log, needed)
        if not needed and not state["native"]:
            self._carried, self._birth, self._log = state, state["birth"], log
            return [], problems
        count, checksums = state["count"], state["checksums"]
        first = max(count - max(keep, 1), 0)
        if self._native and state["native"]:
            at, native = ([entry for entry in state["native"] if entry[0] <= first] or state["native"])[0]
            self.loader.load_state_dict(deepcopy(native))
            self._open(state["start"], state["birth"], log.before_batch(at), state["reused"])
            starts = [at]
        else:
            checkable = any(checksum is not None for checksum in checksums)
            safe = checkable and not (self.workers and state["drew_late"])
            # Batches go to the workers in turn, so whole rounds are skipped.
            first -= first % max(self.workers, 1)
            skips = self._indexed and first > 0 and (mode == "skip" or (mode == "auto" and safe))
            starts = [0] if not skips else [first] if mode == "skip" else [first, 0]
        batches: deque[Any] = deque(maxlen=keep)
        for start in starts:
            is_native = self._native and state["native"]
            if not is_native and not self._skip_to(state, log, start) and start != starts[-1]:
                continue
            self._count = start
            for number in progress(range(start, count)):
                self.streams.write(state["draws"].get(number, {}))
                try:
                    batches.append(self._fetch())
                except StopIteration:
                    break
            if start == count or not checksums or (self._count == count and self._print.matches(checksums)):
                break
        else:
            problems.append(self._mismatch(mode))
        if state["ended"]:  # a dataset may prepare its next pass after its last sample
            next(self._source, None)
            self._ended = True
        self._first_draws.clear()
        self._last_draws.clear()
        for number, states in state["draws"].items():
            self._note_draw(number, states)
        self._drew_late, self._log = state["drew_late"], log
        return list(batches), problems

    def _begin(self, start: States, reused: bool = False) -> None:
        self._start, self._reused, self._carried = start, reused, None
        self._count, self._ended, self._drew_late = 0, False, False
        self._first_draws, self._last_draws = [], deque(maxlen=_KEPT_DRAWS)
        self._snapshots: deque[tuple[int, Any]] = deque(maxlen=2)
        self._print = Fingerprint(None)

    def _open(
        self, start: States, birth: States, workers: dict[int, States], reused: bool = False, skip: int = 0
    ) -> None:
        """Start a pass from ``start``. If its workers were ``reused``, they were seeded from ``birth``."""
        self._begin(start, reused)
        self._birth = birth
        self.streams.write(birth if reused and self.workers else start)
        if not self.workers:
            self._source = iter(self.loader)
            return

        def start_sampler(sampler: Any) -> Iterator:
            if reused:
                self.streams.write(start)
            indices = iter(sampler)
            deque(islice(indices, skip), maxlen=0)
            return indices

        probe = WorkerProbe(self.loader.worker_init_fn, self.loader.collate_fn, workers)
        late = start_sampler if (reused or skip) and not self._native else None
        self._source = compat_loader.start_workers(self.loader, probe, self._receive, late, skip)

    def _skip_to(self, state: dict[str, Any], log: WorkerLog, number: int) -> bool:
        """Reopen the pass and skip ``number`` batches of indices. False if that cannot be trusted."""
        self.close()
        compat_loader.drop_iterator(self.loader)
        self._log = WorkerLog()
        self._open(state["start"], state["birth"], log.before_batch(number), state["reused"], number)
        if self.workers or not number:
            return True
        self.streams.write(state["draws"].get(0, {}))
        if not compat_loader.skip_indices(self._source, 1):
            return False
        # A sampler that goes on drawing shares its stream with the augmentation that was left out.
        before = self.streams.read()
        enough = compat_loader.skip_indices(self._source, number - 1)
        return enough and not set(drawn(before, self.streams.read())) & set(GLOBAL_STREAMS)

    def _receive(self, data: Any) -> Any:
        return self._log.take(self._count, data) if isinstance(data, Tagged) else data

    def _fetch(self) -> Any:
        # Lightning reads an unsized loader one batch ahead, so its own state is always one batch too late.
        snapshot = deepcopy(self.loader.state_dict()) if self._native and self.looks_ahead else None
        before = self.streams.read()
        try:
            batch = next(self._source)
        except StopIteration:
            self._ended = True
            raise
        self.after_fetch = self.streams.read()
        names = drawn(before, self.after_fetch)
        if self._count == 0:
            self._note_draw(0, before)
        elif names:
            self._note_draw(self._count, {name: before[name] for name in names})
            self._drew_late = self._drew_late or any(name in GLOBAL_STREAMS for name in names)
        if snapshot is not None:
            self._snapshots.append((self._count, snapshot))
        self._count += 1
        self._print = Fingerprint(batch)
        return batch

    def _note_draw(self, number: int, states: States) -> None:
        early = len(self._first_draws) < _KEPT_DRAWS
        (self._first_draws if early else self._last_draws).append((number, states))

    def _is_drained(self) -> bool:
        return self._ended or self._count == length_of(self.loader)

    def _known_problems(self, state: dict[str, Any], log: WorkerLog, needed: bool) -> list[str]:
        problems = []
        if self.workers and not getattr(self.loader, "in_order", True):
            problems.append("with in_order=False the order of the batches depends on timing")
        if state["workers"] != self.workers and (log.drew or state["drew_late"] or not self._indexed):
            problems.append(f"num_workers changed from {state['workers']} to {self.workers}")
        if state["persistent"] and log.drew and (log.unknown if needed else not state["drained"]):
            problems.append(
                "persistent workers drew random numbers for batches that an epoch cut short never used "
                "(set persistent_workers=False)"
            )
        if not self._standard and not self._native and getattr(self.loader, "persistent_workers", False):
            problems.append(
                f"the random state of {type(self.loader).__name__}'s persistent workers is out of reach "
                "(set persistent_workers=False if they augment)"
            )
        return problems

    def _mismatch(self, mode: str) -> str:
        if mode == "skip" and self._indexed:
            return "skipping led to another batch than the checkpoint's last one (try fast_forward='load')"
        return (
            "the loader does not repeat the checkpoint's last batch: its data changed, or it draws from a "
            "generator that is unseeded, out of reach, or shared with the model (give the dataset or sampler "
            "a seeded generator as an attribute)"
        )


class StatefulTap(LoaderTap):
    """Leaves the loader's own state in the checkpoint, so that it also resumes without the kit."""

    _given: Any = None

    def state_dict(self) -> Any:
        # An idle StatefulDataLoader would start a pass to answer.
        idle = self.parked or self._carried is not None
        return (self._given or {}) if idle else self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._given = state
        if not self.parked:
            self.loader.load_state_dict(state)


def tap(loader: Any) -> LoaderTap:
    return (StatefulTap if is_stateful(loader) else LoaderTap)(loader)
