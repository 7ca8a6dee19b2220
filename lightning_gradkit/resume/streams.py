"""The random state of a process, of the generators that an object can reach, and of loader workers."""

import inspect
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine
from torch.utils.data import get_worker_info

from ..core.nested import map_leaves
from ..core.reachable import Place, places
from ..engine.framework import pl

States = dict[str, Any]
GLOBAL_STREAMS = ("python", "numpy", "torch")
MODULE_STREAMS = ".0."  # how the names of the module's own begin, in ``Recorder.other_streams``
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random, SobolEngine)
NOT_THE_USERS = (pl.Trainer, pl.loggers.Logger)  # no walk enters these

_EPOCH_COUNTERS = ("epoch", "_epoch")
_PYTHON_WORDS = struct.Struct("<625I")
_MAX_FUNCTIONS = 500
_DEPTH_IN_GLOBALS = 3
_KEPT_BATCHES = 3  # of each worker: a resume reads the last batch again, and Lightning may have read one ahead


class Streams:
    """Python's, NumPy's and torch's global generators, and those that ``root`` holds or that its code names.

    Integer attributes named ``epoch`` count too, since samplers and datasets seed themselves from them.
    """

    def __init__(self, root: object = None) -> None:
        shared = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        self._places = {name: Place(shared, name) for name in shared}
        if root is None:
            return
        code = {id(type(root)): type(root)}
        for path, place, value in places(root, NOT_THE_USERS):
            if type(value) in (bool, int, float, str):
                if type(value) is int and place.owner is not None and place.key in _EPOCH_COUNTERS:
                    self._places[path] = place
            elif isinstance(value, GENERATORS):
                self._places[path] = place
            else:
                source = _code_of(value)
                code[id(source)] = source
        for name, named in _named_by(code.values()).items():
            for path, place, value in places({name: named}, NOT_THE_USERS, max_depth=_DEPTH_IN_GLOBALS):
                if isinstance(value, GENERATORS):
                    self._places[f"script{path}"] = place

    def read(self) -> States:
        """Values that compare with ``==`` and are cheap enough to take on every batch."""
        return {name: _read(place.get()) for name, place in self._places.items()}

    def write(self, states: States) -> None:
        for name in states.keys() & self._places.keys():
            place = self._places[name]
            if isinstance(states[name], int):
                place.set(states[name])
            elif states[name] is not None:
                _write(place.get(), states[name])


def drawn(before: States, after: States) -> list[str]:
    return [name for name in before if before[name] != after[name]]


def torch_generator(state: bytes) -> torch.Generator:
    generator = torch.Generator()
    _write(generator, state)
    return generator


def _numpy_state(source: Any) -> dict[str, Any]:
    is_modern = isinstance(source, np.random.Generator)
    return dict(source.bit_generator.state) if is_modern else source.get_state(legacy=False)


def _read(source: Any) -> Any:
    if isinstance(source, random.SystemRandom):  # it has no state
        return None
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if source is random or isinstance(source, random.Random):
        version, words, gauss = source.getstate()
        return version, _PYTHON_WORDS.pack(*words), gauss  # 625 integers would be slow to send and to save
    if isinstance(source, SobolEngine):
        return {
            name: value.numpy().tobytes() if isinstance(value, Tensor) else value
            for name, value in vars(source).items()
        }
    if source is np.random or isinstance(source, GENERATORS):
        return map_leaves(lambda leaf: leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf, _numpy_state(source))
    return source if type(source) is int else None


def _write(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif source is random or isinstance(source, random.Random):
        source.setstate((state[0], _PYTHON_WORDS.unpack(state[1]), state[2]))
    elif isinstance(source, SobolEngine):
        for name, value in vars(source).items():
            if isinstance(value, Tensor):
                vars(source)[name] = torch.frombuffer(bytearray(state[name]), dtype=value.dtype).view(value.shape)
        source.num_generated = state["num_generated"]
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = _with_arrays(state, _numpy_state(source))
    elif source is np.random or isinstance(source, np.random.RandomState):
        source.set_state(_with_arrays(state, _numpy_state(source)))


def _with_arrays(state: Any, like: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(item, like[key]) for key, item in state.items()}
    return np.frombuffer(state, dtype=like.dtype).copy() if isinstance(state, bytes) else state


def _code_of(value: Any) -> Any:
    if isinstance(value, MethodType):
        return value.__func__
    return value if isinstance(value, (type, FunctionType)) else type(value)


def _named_by(sources: Iterable[Any]) -> dict[str, Any]:
    """The globals that these classes and functions of the user's name, with class attributes and methods' closures."""
    found: dict[str, Any] = {}
    queue = list(sources)
    seen: set[int] = set()
    for source in queue:  # it grows
        if id(source) in seen or len(seen) > _MAX_FUNCTIONS or not is_users(source):
            continue
        seen.add(id(source))
        named = dict(_class_values(source) if isinstance(source, type) else _global_values(source))
        found.update(named)
        queue += [*getattr(source, "__bases__", ()), *map(_code_of, named.values())]
    return found


def _class_values(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        value = getattr(member, "__func__", member) if isinstance(member, (staticmethod, classmethod)) else member
        if isinstance(value, FunctionType):
            value = inspect.unwrap(value)
        yield f"{kind.__name__}.{name}", value
        if isinstance(value, FunctionType):
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                try:
                    yield f"{kind.__name__}.{name}.{variable}", cell.cell_contents
                except ValueError:  # it has no value yet
                    continue


def _global_values(function: FunctionType) -> Iterator[tuple[str, Any]]:
    names = sorted(set(_names_in(function.__code__)))
    own = function.__globals__
    modules = [own[name] for name in names if isinstance(own.get(name), ModuleType) and is_users(own[name])]
    for table in (own, *map(vars, modules)):
        prefix = str(table.get("__name__")).replace("__mp_main__", "__main__")  # as a spawned process calls it
        yield from ((f"{prefix}.{name}", table[name]) for name in names if name in table)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def is_users(source: Any) -> bool:
    """Whether a class, function or module is neither Python's nor that of an installed package."""
    name = source.__name__ if isinstance(source, ModuleType) else getattr(source, "__module__", None)
    package = str(name).partition(".")[0]
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return False
    file = str(getattr(sys.modules.get(str(name)), "__file__", ""))
    return "site-packages" not in file and "dist-packages" not in file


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


@dataclass
class WorkerLog:
    """What one set of workers reported, by worker: enough to restart them at a pass's start or near its position."""

    latest: dict[int, States] = field(default_factory=dict)
    first: dict[int, States] = field(default_factory=dict)  # in this pass
    recent: dict[int, list[tuple[int, States]]] = field(default_factory=dict)  # before a batch, with its number
    # Workers that have prefetched for a pass that was cut short, and have not reported since.
    unknown: list[int] = field(default_factory=list)

    @property
    def drew(self) -> bool:
        return any(self.latest.values())

    def for_next_pass(self, drained: bool) -> "WorkerLog":
        return WorkerLog(dict(self.latest), unknown=[] if drained or not self.drew else list(self.latest))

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
