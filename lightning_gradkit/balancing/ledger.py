"""What a module remembers about its loss weights, and the windows of its logged numbers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..core.devices import read_scalars, wide_dtype
from ..core.window import Window
from ..engine.callback import check_state_version
from .layer import LayerWatch
from .probe import Reading
from .rules import Rule
from .scale import ProbeScale

CHECKPOINT_KEY = "gradkit_loss_weights"
_VERSION = 1


class Ledger:
    """The state is kept by loss name, so a loss can join or leave. Tensors are replaced, never changed."""

    def __init__(self) -> None:
        self.losses: dict[str, dict[str, Tensor | float]] = {}
        self.calls_since_probe: dict[str, int] = {}
        self.scales: dict[str, ProbeScale] = {}
        self.nonfinite: Tensor | float = 0.0
        self.windows: dict[str, Window] = defaultdict(Window)
        self.rule: Rule | None = None
        # These belong to the running Trainer, and are set by its callback.
        self.watch: LayerWatch | None = None
        self.unnamed_calls: int | None = None  # None outside a batch
        self.not_reused: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Ledger.__init__(self)
        self.load_state_dict(state)

    def is_due(self, names: Sequence[str], rule: Rule) -> bool:
        period = rule.every_n_steps
        return any(self.calls_since_probe.get(name, period) >= period for name in names)

    def weights(self, names: Sequence[str], device: torch.device) -> Tensor:
        return self._column(names, "weight", 1.0, device)

    def hold(self, names: Sequence[str], device: torch.device) -> Tensor:
        """The weights for a training call between two probes."""
        weights = self.weights(names, device)
        for name, weight in zip(names, weights, strict=True):
            self.calls_since_probe[name] += 1
            self.windows[f"weight/{name}"].add(weight)
        return weights

    def update(self, names: Sequence[str], rule: Rule, reading: Reading) -> Tensor:
        """Take in a probe, unless anything that follows from it is not finite. Reads nothing from the device."""
        defaults = {"weight": 1.0, "probes": 0.0, **rule.remembers}
        device = reading.norms.device
        old = {key: self._column(names, key, default, device) for key, default in defaults.items()}
        weights, memory = rule.weigh(names, reading.norms, reading.values, {k: old[k] for k in rule.remembers})
        if rule.smoothing:
            weights = weights.lerp(old["weight"], rule.smoothing).where(old["probes"] > 0, weights)
        new = {"weight": weights, "probes": old["probes"] + 1, **memory}
        table = torch.stack([new[key] for key in defaults])
        good = table.isfinite().all() & reading.norms.isfinite().all()
        table = table.where(good, torch.stack(list(old.values())))
        self.nonfinite = _on(self.nonfinite, device) + ~good
        for name, column, norm in zip(names, table.T, reading.norms, strict=True):
            entry = dict(zip(defaults, column, strict=True))
            self.losses[name] = entry
            self.calls_since_probe[name] = 1
            self.windows[f"weight/{name}"].add(entry["weight"])
            self.windows[f"norm/{name}"].add(norm)
        for (i, first), (j, second) in combinations(enumerate(names), 2):
            self.windows[f"cosine/{first}/{second}"].add(reading.cosines[i, j])
        return table[0]

    def pop_metrics(self) -> dict[str, Tensor | float]:
        metrics: dict[str, Tensor | float] = {key: w.pop()[0] for key, w in self.windows.items() if w}
        return {**metrics, "nonfinite": self.nonfinite} if metrics else {}

    def state_dict(self) -> dict[str, Any]:
        flat = [value for entry in self.losses.values() for value in entry.values()]
        numbers = iter(read_scalars([*flat, self.nonfinite]))
        return {
            "version": _VERSION,
            "losses": {name: {key: next(numbers) for key in entry} for name, entry in self.losses.items()},
            "nonfinite": int(next(numbers)),
            "calls_since_probe": dict(self.calls_since_probe),
            "scales": {name: asdict(scale) for name, scale in self.scales.items()},
            "windows": {key: w.state_dict()["totals"].tolist() for key, w in self.windows.items() if w},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state_version("AdaptiveLossMixin", state, _VERSION)
        self.losses = {name: dict(entry) for name, entry in state["losses"].items()}
        self.nonfinite = float(state["nonfinite"])
        self.calls_since_probe = dict(state["calls_since_probe"])
        self.scales = {name: ProbeScale(**scale) for name, scale in state["scales"].items()}
        self.windows.clear()
        for key, totals in state["windows"].items():
            self.windows[key].load_state_dict({"totals": torch.tensor(totals, dtype=torch.float64, device="cpu")})

    def _column(self, names: Sequence[str], key: str, default: float, device: torch.device) -> Tensor:
        return torch.stack([_on(self.losses.get(name, {}).get(key, default), device) for name in names])


def ledger_of(module: Any) -> Ledger:
    """Made on first use, so the mixin needs no ``__init__``."""
    attributes = vars(module)
    if "_gradkit_ledger" not in attributes:
        attributes["_gradkit_ledger"] = Ledger()
    return attributes["_gradkit_ledger"]


def _on(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        # Apple's GPUs hold no float64, and cannot convert to it on the way to the host.
        wide = wide_dtype(device)
        return value.to(wide).to(device) if value.is_cpu else value.to(device).to(wide)
    return torch.full((), value, dtype=wide_dtype(device), device=device)
