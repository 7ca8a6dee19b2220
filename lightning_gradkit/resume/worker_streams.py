"""Carries the random state of loader workers to the training process, and back after a resume."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .random_streams import States, Streams, drawn

_KEPT_BATCHES = 3  # of each worker: a resume reads the last batch again, and Lightning may have read one ahead


class Tagged(NamedTuple):
    """A batch on its way from a worker, with the streams that making it moved."""

    batch: Any
    worker: int
    before: States
    after: States


class WorkerProbe:
    """Stands in for ``worker_init_fn`` and ``collate_fn``. Each worker has its own copy."""

    def __init__(self, init_fn: Callable | None, collate_fn: Callable, states: dict[int, States]) -> None:
        self._init_fn = init_fn
        self._collate_fn = collate_fn
        self._states = states

    def start(self, worker: int) -> None:
        if self._init_fn is not None:
            self._init_fn(worker)
        self._worker = worker
        self._streams = Streams([getattr(get_worker_info(), "dataset", None), self._collate_fn])
        self._streams.write(self._states.get(worker, {}))
        self._latest = self._streams.read()

    def collate(self, samples: Any) -> Tagged:
        batch = self._collate_fn(samples)
        before = self._latest
        self._latest = self._streams.read()
        names = drawn(before, self._latest)
        return Tagged(batch, self._worker, {n: before[n] for n in names}, {n: self._latest[n] for n in names})


class WorkerLog:
    """What one set of workers reported: enough to restart them at a pass's start or near its position."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {}
        self.latest: dict[int, States] = dict(state.get("latest", {}))
        self.first: dict[int, States] = dict(state.get("first", {}))
        self.recent: dict[int, list[tuple[int, States]]] = dict(state.get("recent", {}))
        # Workers that have prefetched for a pass that was cut short, and have not reported since.
        self.unknown: list[int] = list(state.get("unknown", []))

    @property
    def drew(self) -> bool:
        return any(self.latest.values())

    def state(self) -> dict[str, Any]:
        return {name: value.copy() for name, value in vars(self).items()}

    def new_pass(self, drained: bool) -> None:
        self.first = {}
        self.recent = {}
        self.unknown = [] if drained or not self.drew else list(self.latest)

    def take(self, number: int, tagged: Tagged) -> Any:
        worker = tagged.worker
        before = {**self.latest.get(worker, {}), **tagged.before}
        self.latest[worker] = {**before, **tagged.after}
        self.first.setdefault(worker, before)
        self.recent[worker] = [*self.recent.get(worker, []), (number, before)][-_KEPT_BATCHES:]
        if worker in self.unknown:
            self.unknown.remove(worker)
        return tagged.batch

    def before_batch(self, number: int) -> dict[int, States]:
        """Each worker's state before its first batch from ``number`` on."""
        if number == 0:
            return {**self.latest, **self.first}
        return {
            worker: next((states for at, states in self.recent.get(worker, []) if at >= number), latest)
            for worker, latest in self.latest.items()
        }
