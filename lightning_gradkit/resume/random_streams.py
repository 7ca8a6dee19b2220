"""Reading and writing the random state of a process, and of the generators that an object holds."""

import random
import struct
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.framework import pl

States = dict[str, Any]
GLOBAL_STREAMS = ("python", "numpy", "torch")

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (Tensor, np.ndarray, str, bytes, type, ModuleType, FunctionType, random.SystemRandom, pl.Trainer)
_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 6, 5000, 64
_PYTHON_WORDS = struct.Struct("<625I")


class Streams:
    """Python's, NumPy's and torch's global generators, and those that can be reached from ``root``.

    Integer attributes named ``epoch`` count too, since samplers and datasets seed themselves from them.
    """

    def __init__(self, root: object = None) -> None:
        shared = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        # Holder and key rather than the generator, so that one which is replaced is followed.
        self._places: dict[str, tuple[Any, Any]] = {name: (shared, name) for name in shared}
        self._places.update(_search(root))

    def read(self) -> States:
        """Values that compare with ``==`` and are cheap enough to take on every batch."""
        return {name: _read(_at(holder, key)) for name, (holder, key) in self._places.items()}

    def write(self, states: States) -> None:
        for name in states.keys() & self._places.keys():
            holder, key = self._places[name]
            if isinstance(states[name], int):
                holder[key] = states[name]
            elif states[name] is not None:
                _write(_at(holder, key), states[name])


def drawn(before: States, after: States) -> list[str]:
    return [name for name in before if before[name] != after[name]]


def read_device(device: torch.device) -> Tensor | None:
    """The state of an accelerator's generator, which lives on the host: reading it waits for nothing."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend.get_rng_state(device) if backend and hasattr(backend, "get_rng_state") else None


def write_device(device: torch.device, state: Tensor) -> None:
    getattr(torch, device.type).set_rng_state(state, device)


def pack(value: Any) -> Any:
    """Turn the bytes in nested states into tensors, which every checkpoint loader accepts."""
    if isinstance(value, bytes):
        return {"as_bytes": torch.from_numpy(np.frombuffer(value, dtype=np.uint8).copy())}
    return _map(pack, value)


def unpack(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"as_bytes"}:
        return value["as_bytes"].cpu().numpy().tobytes()
    return _map(unpack, value)


def _map(function: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _search(root: object) -> Iterator[tuple[str, tuple[Any, Any]]]:
    queue = deque([("", root, 0)])
    seen: set[int] = set()
    while queue and len(seen) < _MAX_OBJECTS:
        path, parent, depth = queue.popleft()
        is_container = isinstance(parent, (dict, list, tuple))
        holder: Any = parent if is_container else getattr(parent, "__dict__", None)
        if id(parent) in seen or not isinstance(holder, (dict, list, tuple)):
            continue
        if is_container and len(holder) > _MAX_ITEMS:  # samples, not settings
            continue
        seen.add(id(parent))
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if not isinstance(key, (str, int)) or key == "_iterator" or isinstance(value, _OPAQUE):
                continue
            is_counter = not is_container and key in ("epoch", "_epoch") and type(value) is int
            if is_counter or isinstance(value, _GENERATORS):
                yield f"{path}.{key}", (holder, key)
            elif depth < _MAX_DEPTH:
                queue.append((f"{path}.{key}", value, depth + 1))


def _at(holder: Any, key: Any) -> Any:
    return holder.get(key) if isinstance(holder, dict) else next(iter(holder[key : key + 1]), None)


def _numpy_state(source: Any) -> dict[str, Any]:
    is_modern = isinstance(source, np.random.Generator)
    return dict(source.bit_generator.state) if is_modern else source.get_state(legacy=False)


def _read(source: Any) -> Any:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if source is random or isinstance(source, random.Random):
        version, words, gauss = source.getstate()
        return version, _PYTHON_WORDS.pack(*words), gauss  # 625 integers would be slow to send and to save
    if source is np.random or isinstance(source, _GENERATORS):
        return _without_arrays(_numpy_state(source))
    return source if type(source) is int else None


def _write(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif source is random or isinstance(source, random.Random):
        source.setstate((state[0], _PYTHON_WORDS.unpack(state[1]), state[2]))
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = _with_arrays(state, _numpy_state(source))
    elif source is np.random or isinstance(source, np.random.RandomState):
        source.set_state(_with_arrays(state, _numpy_state(source)))


def _without_arrays(state: Any) -> Any:
    return state.tobytes() if isinstance(state, np.ndarray) else _map(_without_arrays, state)


def _with_arrays(state: Any, like: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(item, like[key]) for key, item in state.items()}
    return np.frombuffer(state, dtype=like.dtype).copy() if isinstance(state, bytes) else state
