"""A few entries of each weight matrix, from which the size of an update can be estimated."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.compat import local_shard
from ..core.sharding import Layout

_ENTRIES = 512
_MOST_MATRICES = 64


class WeightSample:
    """Evenly spaced entries of this rank's part of up to 64 matrices. Each call costs a few launches."""

    def __init__(self, layout: Layout, shapes: Mapping[int, torch.Size]) -> None:
        """``shapes`` has the real shapes of flattened parameters, by ``id``."""
        self.layout = layout
        self._shapes = shapes
        self._every = math.ceil(len(layout.names) / (2 * _MOST_MATRICES)) | 1  # odd, as weights and biases alternate
        self._chosen: list[tuple[int, Tensor]] = []
        self._views: list[Tensor] = []
        self._before: Tensor | None = None

    def _live_views(self) -> list[Tensor]:
        return [_spaced(local_shard(parameter).detach()) for _, parameter in self._chosen]

    def take(self, positions: list[int]) -> None:
        """Before an update of the parameters at these positions of the layout."""
        pairs = [(self.layout.slots[position], self.layout.parameters[position]) for position in positions]
        matrices = [(slot, p) for slot, p in pairs if len(self._shapes.get(id(p), p.shape)) > 1 and not p.is_complex()]
        self._chosen = [(slot, p) for slot, p in matrices if slot % self._every == 0] or matrices[:_MOST_MATRICES]
        self._views = self._live_views()
        self._before = torch.cat(self._views).float() if self._chosen else torch.empty(0)

    @torch.no_grad()
    def squares(self) -> list[float]:
        """After the update: by slot, the sums of squares of the weights, and then those of their changes."""
        # Under master weights, a parameter showed its master when the sample was taken.
        pairs = zip(self._live_views(), self._views, strict=True)
        return self._squares([now if now.dtype == then.dtype else then for now, then in pairs])

    @torch.no_grad()
    def squares_of_sign_step(self, gradients: Mapping[int, Tensor], rates: Mapping[int, float]) -> list[float]:
        """The same in advance, if each entry that has a gradient moves by its rate. Both are by parameter ``id``."""
        changes = [rates.get(id(p), 0.0) * (_spaced(gradients[id(p)]) != 0) for _, p in self._chosen]
        return self._squares([view.float() + change for view, change in zip(self._views, changes, strict=True)])

    def _squares(self, views: list[Tensor]) -> list[float]:
        assert self._before is not None
        size = len(self.layout.names)
        if not views:
            return [0.0] * (2 * size)
        before, after = torch.stack([self._before, torch.cat(views).float()]).cpu().double()
        owners = torch.tensor([slot for slot, _ in self._chosen], device="cpu")
        owners = owners.repeat_interleave(torch.tensor([len(view) for view in views], device="cpu"))
        entries = torch.cat([before, after - before]).square()
        return torch.bincount(torch.cat([owners, owners + size]), entries, 2 * size).tolist()


def _spaced(values: Tensor) -> Tensor:
    """A view. The stride shares no factor with the size, so it meets all rows and columns."""
    is_dense = values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)
    flat = values.as_strided((values.numel(),), (1,)) if is_dense else values.flatten()
    stride = max(1, len(flat) // _ENTRIES)
    while math.gcd(stride, len(flat)) > 1:
        stride += 1
    return flat[::stride]
