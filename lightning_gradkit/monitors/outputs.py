"""Numbers out of whatever a step returns."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import devices
from ..core.compat import is_dtensor

_REAL_KINDS = "biuf"  # numpy's booleans, integers and floats


def is_scalar(value: Any) -> bool:
    """Whether it is one floating-point number. Integers are more likely counts or labels."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.is_floating_point()
    return isinstance(value, (float, np.floating))


def mean_of(value: Any) -> Tensor | float | None:
    """A scalar of our own, as the model may reuse its tensor or keep a graph on it. None if it holds no numbers."""
    if isinstance(value, Tensor):
        return _mean_of_tensor(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return float(value.mean(dtype=np.float64)) if value.size and value.dtype.kind in _REAL_KINDS else None
    if isinstance(value, (list, tuple)) and value:
        means: list[Any] = [mean_of(item) for item in value]
        on_devices = {mean.device for mean in means if isinstance(mean, Tensor)}
        return None if len(on_devices) > 1 or any(mean is None for mean in means) else sum(means) / len(means)
    return None


def _mean_of_tensor(value: Any) -> Tensor | float | None:
    if type(value) is Tensor and value.ndim == 0 and value.is_floating_point() and devices.is_host(value.device):
        return value.item()  # several times cheaper than a tensor operation
    if value.is_complex() or value.is_nested or value.layout is not torch.strided or not value.numel():
        return None
    value = value.detach()
    if is_dtensor(value):
        value = value.full_tensor()
    return value.mean(dtype=devices.wide_dtype(value.device)).as_subclass(Tensor)
