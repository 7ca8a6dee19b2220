"""Reading and writing the random state of a process, and of the generators that an object holds."""

import random
import struct
from typing import Any

import numpy as np
import torch

from .reachable import Place, search

States = dict[str, Any]
GLOBAL_STREAMS = ("python", "numpy", "torch")

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_EPOCH_COUNTERS = ("epoch", "_epoch")
_PYTHON_WORDS = struct.Struct("<625I")


class Streams:
    """Python's, NumPy's and torch's global generators, and those that can be reached from ``root``.

    Integer attributes named ``epoch`` count too, since samplers and datasets seed themselves from them.
    """

    def __init__(self, root: object = None) -> None:
        shared = {"python": random, "numpy": np.random, "torch": torch.default_generator}
        self._places = {name: Place(shared, name) for name in shared}
        self._places.update(search(root, _GENERATORS, _EPOCH_COUNTERS))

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
    if isinstance(state, dict):
        return {key: _without_arrays(item) for key, item in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any, like: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(item, like[key]) for key, item in state.items()}
    return np.frombuffer(state, dtype=like.dtype).copy() if isinstance(state, bytes) else state
