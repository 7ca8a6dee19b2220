"""Which parameters have had a gradient so far."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core import devices
from ..core.compat import local_shard


class Ledger:
    """Watches each parameter until its first gradient that is not zero, so a healthy run soon costs nothing.

    Attributes:
        waiting: The parameters without such a gradient.
        zeros: Those of them that had a gradient of zeros.
        reached: The names of all others.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, Tensor] = {}
        self.zeros: set[str] = set()
        self.reached: set[str] = set()
        self._unread: dict[str, Tensor] = {}

    def watch(self, parameters: Mapping[str, Tensor]) -> None:
        self.waiting = {name: p for name, p in parameters.items() if name not in self.reached}

    def note_gradients(self) -> None:
        for name, parameter in self.waiting.items():
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.layout is not torch.strided:
                self._unread[name] = torch.ones((), dtype=torch.bool, device="cpu")
                continue
            found = local_shard(gradient).detach().any()
            self._unread[name] = found | self._unread[name] if name in self._unread else found

    def read(self) -> None:
        """Waits for the device, if any parameter is still in doubt."""
        for name, found in zip(self._unread, devices.read_scalars(list(self._unread.values())), strict=True):
            if found:
                self.reached.add(name)
                self.zeros.discard(name)
                self.waiting.pop(name, None)
            else:
                self.zeros.add(name)
        self._unread = {}
