"""What a layer's output says about its units."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core import devices
from .samples import is_plain

_CHANNELS_FIRST = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm, nn.PReLU),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass
class Activity:
    """One layer's outputs over some calls, still on their device.

    Attributes:
        peaks: The largest value of each unit.
        largest: The largest absolute value.
        squares: The sum of the squares.
        rows: How many values each unit gave.
    """

    peaks: Tensor
    largest: Tensor
    squares: Tensor
    rows: int

    @property
    def count(self) -> int:
        return self.rows * len(self.peaks)

    def inactive(self, floor: float = 0.0) -> Tensor:
        """How many units never rose above ``floor``."""
        return (self.peaks <= floor).sum()

    def merged(self, other: "Activity | None") -> "Activity":
        if other is None or other.peaks.shape != self.peaks.shape or other.peaks.device != self.peaks.device:
            return self
        peaks = torch.maximum(self.peaks, other.peaks)
        largest = torch.maximum(self.largest, other.largest)
        return Activity(peaks, largest, self.squares + other.squares, self.rows + other.rows)


def is_layer(module: nn.Module) -> bool:
    """Whether the module holds parameters itself, or through a parametrization such as weight norm."""
    return next(module.parameters(recurse=False), None) is not None or nn.utils.parametrize.is_parametrized(module)


def main_output(output: Any) -> Tensor | None:
    """The output itself, or the first of several, as with recurrent and attention layers."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output if is_plain(output) and output.is_floating_point() and output.ndim and output.numel() else None


def _unit_axis(module: nn.Module, output: Tensor) -> int:
    if isinstance(module, _CONVOLUTIONS):
        return output.ndim - len(module.kernel_size) - 1
    return 1 if isinstance(module, _CHANNELS_FIRST) and output.ndim > 1 else output.ndim - 1


def measure(module: nn.Module, output: Tensor) -> Activity:
    values = output.detach()
    values = values[None] if values.ndim == 1 else values
    axis = _unit_axis(module, values)
    wide = torch.promote_types(values.dtype, torch.float32)
    peaks = values.amax([other for other in range(values.ndim) if other != axis]).to(wide)
    largest = torch.maximum(peaks.amax(), -values.amin().to(wide))
    squares = torch.linalg.vector_norm(values, dim=-1, dtype=wide).square().sum()
    return Activity(peaks, largest, squares, values.numel() // len(peaks))


class ActivityLog:
    """How the layers have changed since a look began."""

    def __init__(self) -> None:
        self.dead: dict[str, tuple[float, float]] = {}  # the first and the latest share of units that never fire
        self._first: dict[str, Activity] = {}
        self._latest: dict[str, Activity] = {}

    def note_size(self, name: str, activity: Activity) -> None:
        self._first.setdefault(name, activity)
        self._latest[name] = activity

    def note_dead(self, name: str, share: float) -> None:
        self.dead[name] = self.dead.get(name, (share,))[0], share

    def growth(self) -> float:
        """The largest RMS of any layer over the largest at first, or over 1 if that is more."""
        return _largest_rms(self._latest) / max(_largest_rms(self._first), 1.0)


def _largest_rms(layers: dict[str, Activity]) -> float:
    return max(devices.read_scalars([each.squares / each.count for each in layers.values()]), default=0.0) ** 0.5
