"""The form in which one rank's point is stored."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from .stages import FRESH, Point

_PROTOCOL = 4


class _Writer(pickle.Pickler):
    """Writes Python's own values, and a place in ``objects`` for anything else."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.objects: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is int:  # the marker itself
            return NotImplemented
        self.objects.append(value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value)
        return int, (len(self.objects) - 1,)


class _Reader(pickle.Unpickler):
    """Imports and calls nothing, so it is as safe as ``weights_only=True``."""

    def __init__(self, data: bytes, objects: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("builtins", "int"):
            raise pickle.UnpicklingError(f"ExactResume's state is damaged: it asks for {module}.{name}.")
        return self._objects.__getitem__


def pack(point: Point) -> dict[str, Any]:
    """A copy in host memory. Its thousands of small values become one tensor, or rank 0 would handle each."""
    file = io.BytesIO()
    writer = _Writer(file)
    writer.dump(point)
    return {
        "stage": point["stage"],
        "logger_step": None if point["stage"] == FRESH else point["counters"]["logger_step"],
        "problems": list(point.get("problems", ())),
        "values": torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8),
        "objects": writer.objects,
    }


def unpack(packed: dict[str, Any]) -> Point:
    if "values" not in packed:
        return _from_version_1(packed)
    return _Reader(_to_bytes(packed["values"]), packed["objects"]).load()


def _from_version_1(value: Any) -> Any:
    """It stored the point as it is, with a tensor for each random state."""
    if type(value) is dict and value.keys() == {"as_bytes"}:
        return _to_bytes(value["as_bytes"])
    if type(value) is dict:
        return {key: _from_version_1(item) for key, item in value.items()}
    return type(value)(map(_from_version_1, value)) if type(value) in (list, tuple) else value


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
