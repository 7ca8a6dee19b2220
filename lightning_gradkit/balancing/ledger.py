"""What a module remembers about its loss weights, and the windows of its logged numbers."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..core.devices import move, read_scalars, wide_dtype
from ..core.storable import storable
from ..core.window import Window
from ..engine.callback import check_state_version
from .gramian import GramianRule, WeightingState
from .graph import LayerWatch
from .probe import Probe, ProbeScale
from .rules import Reading, Rule

CHECKPOINT_KEY = "gradkit_loss_weights"
_VERSION = 1
_MOST_LOSSES_FOR_PAIRS = 8


class Ledger:
    """The state is kept by loss name, so a loss can join or leave. Tensors are replaced, never changed."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.losses: dict[str, dict[str, Tensor | float]] = {}
        self.calls_since_probe: dict[str, int] = {}
        self.scales: dict[str, ProbeScale] = {}
        self.nonfinite: Tensor | float = 0.0
        self.windows: dict[str, Window] = defaultdict(Window)
        self.rule: Rule | None = None
        self.weighting = WeightingState()
        # These belong to the running Trainer, and are set by its callback.
        self.watch: LayerWatch | None = None
        self.unnamed_calls: int | None = None  # None outside a batch
        self.is_repeating = False  # an optimizer is evaluating its closure again
        self.not_reused: set[str] = set()
        if state is not None:
            self.load_state_dict(state)

    __setstate__ = __init__  # for the pickles of releases up to 0.2.0

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names no internal class. ``ledger_of`` makes a ledger of it again."""
        return dict, (self.state_dict(),)

    def configured_rule(self, configure: Callable[[], object]) -> Rule:
        if self.rule is None:
            if not isinstance(rule := configure(), Rule):
                raise TypeError(
                    "configure_loss_balancer() must return a NormRatio(), GradNorm(), ShareBalancer() or "
                    f"GramianRule(function) from the same import as AdaptiveLossMixin; got {rule!r}."
                )
            self.rule = rule
            if isinstance(rule, GramianRule):
                self.weighting.follow(rule.weighting)
        return self.rule

    def weigh(
        self, module: Any, listed: dict[str, Tensor], rule: Rule, is_training: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The weights, and the terms that they are for. A training call probes the gradients if that is due."""
        losses = {name: listed[name] for name in rule.kit_order(listed)}
        first = next(iter(losses.values()))
        is_new_call = is_training and not self.is_repeating
        period = rule.every_n_steps
        if is_new_call and any(self.calls_since_probe.get(name, period) >= period for name in losses):
            probe = Probe(losses, self.watch or LayerWatch(module), module, rule.reuse_gradients)
            self._update(rule, probe.read(list(listed), self.scales))
            if rule.reuse_gradients:
                self.not_reused.update(losses.keys() - probe.replays.keys())
            losses = losses | probe.replays
        elif is_new_call:
            for name in losses:
                self.calls_since_probe[name] += 1
                self.windows[f"weight/{name}"].add(self._entry(name, "weight", 1.0, first.device))
        return [self._entry(name, "weight", 1.0, first.device).to(first.dtype) for name in losses], [*losses.values()]

    def _update(self, rule: Rule, reading: Reading) -> None:
        """Take in a probe, unless anything that follows from it is not finite. Reads nothing from the device."""
        names = reading.names
        device = reading.norms.device
        old = {"weight": torch.stack([self._entry(n, "weight", rule.kit_first_weight(n), device) for n in names])}
        for key, default in {"probes": 0.0, "probes_at_limit": 0.0, **rule.kit_remembers}.items():
            old[key] = torch.stack([self._entry(name, key, default, device) for name in names])
        answer = rule.kit_weigh(reading, old)
        weights = answer.weights
        if rule.smoothing:
            weights = weights.lerp(old["weight"], rule.smoothing).where(old["probes"] > 0, weights)
        streak = (old["probes_at_limit"] + 1) * (answer.at_limit & (weights != 0))  # a factor of 0 switches a loss off
        new = {"weight": weights, "probes": old["probes"] + 1, "probes_at_limit": streak, **answer.memory}
        before = torch.stack(list(old.values()))
        table = torch.stack([new[key] for key in old]).where(answer.applies, before)
        good = table.isfinite().all() & reading.norms.isfinite().all()
        table = table.where(good, before)
        self.nonfinite = _on(self.nonfinite, device) + ~good
        self.losses.update({name: {} for name in reading.listed if name not in self.losses})
        for name, column, norm in zip(names, table.unbind(1), reading.norms.unbind(), strict=True):
            self.losses[name] = dict(zip(old, column.unbind(), strict=True))
            self.calls_since_probe[name] = 1
            self.windows[f"weight/{name}"].add(self.losses[name]["weight"])  # type: ignore[arg-type]
            self.windows[f"norm/{name}"].add(norm)
        self._note_cosines(reading, by_pair=rule.kit_is_pair or len(self.losses) <= _MOST_LOSSES_FOR_PAIRS)

    def _note_cosines(self, reading: Reading, by_pair: bool) -> None:
        """A key names two losses in the order in which they first came. A zero gradient's NaN is left out."""
        cosines = reading.gram / reading.norms.outer(reading.norms)
        if by_pair:
            places = [(name, reading.names.index(name)) for name in self.losses if name in reading.names]
            for (first, i), (second, j) in combinations(places, 2):
                self.windows[f"cosine/{first}/{second}"].add(cosines[i, j])
        else:
            cosines.diagonal().fill_(math.nan)
            self.windows["cosine_mean"].add(cosines.nanmean())
            self.windows["cosine_min"].add(cosines.nan_to_num(math.inf).min())

    def pop_metrics(self) -> dict[str, Tensor | float]:
        metrics: dict[str, Tensor | float] = {key: w.pop()[0] for key, w in self.windows.items() if w}
        return {**metrics, "nonfinite": self.nonfinite} if metrics else {}

    def state_dict(self) -> dict[str, Any]:
        flat = [value for entry in self.losses.values() for value in entry.values()]
        numbers = iter(read_scalars([*flat, self.nonfinite]))
        weighting = self.weighting.save()
        state = {
            "version": _VERSION,
            "losses": {name: {key: next(numbers) for key in entry} for name, entry in self.losses.items()},
            "nonfinite": int(next(numbers)),
            "calls_since_probe": dict(self.calls_since_probe),
            "scales": {name: asdict(scale) for name, scale in self.scales.items()},
            "windows": {key: w.state_dict()["totals"].tolist() for key, w in self.windows.items() if w},
        }
        return storable(state | {"weighting": weighting} if weighting else state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state_version("AdaptiveLossMixin", state, _VERSION)
        self.losses = {name: dict(entry) for name, entry in state["losses"].items()}
        self.nonfinite = float(state["nonfinite"])
        self.calls_since_probe = dict(state["calls_since_probe"])
        self.scales = {name: ProbeScale(**scale) for name, scale in state["scales"].items()}
        self.weighting.load(state.get("weighting"))
        self.windows.clear()
        for key, totals in state["windows"].items():
            self.windows[key].load_state_dict({"totals": torch.tensor(totals, dtype=torch.float64, device="cpu")})

    def _entry(self, name: str, key: str, default: float, device: torch.device) -> Tensor:
        return _on(self.losses.get(name, {}).get(key, default), device)


def ledger_of(module: Any) -> Ledger:
    """Made on first use, so the mixin needs no ``__init__``."""
    ledger = vars(module).get("_gradkit_ledger")
    if not isinstance(ledger, Ledger):
        ledger = Ledger(ledger)
        vars(module)["_gradkit_ledger"] = ledger
    return ledger


def _on(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.device == device else move(value, wide_dtype(device), device)
    return torch.full((), value, dtype=wide_dtype(device), device=device)
