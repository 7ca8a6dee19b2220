"""Decides which keys share a panel, and what it is called."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from . import names
from .columns import GRAD, LOSS_SCALE, LOSS_WEIGHTS, RATES, RETURNED, matching, of_optimizer, validation_losses
from .data import RunData

EFFECTIVE = " (effective)"
MOST_OWN_PANELS = 12
MOST_PANELS = 40

_BY_OPTIMIZER = r"loss/opt\d+/mean"
_BY_LAYER = {
    GRAD: "Gradient norm by layer",
    r"update_ratio/(?:opt\d+/)?": "Update ratio by layer",
    "activation/rms/": "Activation RMS by layer",
    "activation/max/": "Largest activation by layer",
    "activation/inactive/": "Share of inactive units by layer",
    r"weight/(?:opt\d+/)?": "Weight norm by layer",
}


@dataclass
class Panel:
    title: str
    keys: list[str]
    peaks: list[str] = field(default_factory=list)  # drawn faintly, behind the others
    by_layer: bool = False
    height: float = 1.5  # in inches
    cuts_peaks: bool = False  # the course matters more than the height of a spike


def default_panels(run: RunData) -> list[Panel]:
    """A panel for each family of keys that was recorded."""

    def recorded(title: str, keys: str, peaks: str = "", height: float = 1.5) -> list[Panel]:
        found = matching(run.metrics, keys)
        return [Panel(title, found, matching(run.metrics, peaks), height=height)] if found else []

    panels = _loss_panel(run) + own_panels(run)[:MOST_OWN_PANELS]
    for prefix in dict.fromkeys(key.rpartition("norm")[0] for key in matching(run.metrics, GRAD + "norm(_max)?")):
        title = f"Gradient norm{of_optimizer(prefix)}"
        if prefix + "norm_clipped" in run.metrics:
            title += ", before and after clipping"
        panels += recorded(title, prefix + "norm(_clipped)?", prefix + "norm_max")
    panels += recorded("Learning rate", RATES, "lr/max")
    places: dict[str, int] = {}  # so that all heatmaps list the layers in one order
    for prefix, title in _BY_LAYER.items():
        if keys := matching(run.metrics, prefix + "layer/.+"):
            keys.sort(key=lambda key: places.setdefault(key.partition("layer/")[2], len(places)))
            panels.append(Panel(title, keys, by_layer=True))
    panels += recorded("Loss weights", LOSS_WEIGHTS, height=1.3)
    panels += recorded("Loss scale", LOSS_SCALE, height=1.3)
    panels += recorded("Step time and data wait, in seconds", "speed/step_seconds|data/wait_seconds", height=1.3)
    return panels


def _loss_panel(run: RunData) -> list[Panel]:
    logged = [key for key in names.worth_drawing(run.logged) if names.is_main_loss(key)]
    validation = [key for key in validation_losses(run) if key not in run.logged]
    keys = matching(run.metrics, "loss/mean") + matching(run.metrics, _BY_OPTIMIZER) + logged + validation
    return [Panel("Loss", keys, matching(run.metrics, "loss/max"), height=1.8, cuts_peaks=True)] if keys else []


def own_panels(run: RunData) -> list[Panel]:
    """The user's other metrics, each with its training and validation side by side. Validated ones come first."""
    groups: dict[str, list[str]] = {}
    for key in names.worth_drawing(run.logged):
        if not names.is_main_loss(key):
            groups.setdefault(names.quantity(key), []).append(key)
    for key in matching(run.metrics, RETURNED):
        if key not in run.logged and not re.fullmatch(_BY_OPTIMIZER, key):
            groups.setdefault(names.quantity(key.removeprefix("loss/").removesuffix("/mean")), []).append(key)
    panels = [Panel(title, keys, height=1.3) for title, keys in groups.items()]
    return sorted(panels, key=lambda panel: names.VALIDATION not in map(run.logged.get, panel.keys))


def chosen_panels(keys: str | Iterable[str], recorded: Sequence[str]) -> list[Panel]:
    """A panel for each entry: a key, a pattern such as ``val_*``, or a family such as ``grad/layer``."""
    entries = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    if not entries or not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"keys takes names of metrics, such as ['val_loss', 'grad/norm'], got {keys!r}.")
    if len(entries) > MOST_PANELS:
        raise ValueError(f"A figure holds {MOST_PANELS} panels at most, and keys has {len(entries)} entries.")
    panels = []
    for entry in entries:
        found = _resolve(entry, recorded)
        panels.append(Panel(entry, found, by_layer=len(found) > 1 and all("/layer/" in key for key in found)))
    return panels


def _resolve(entry: str, recorded: Sequence[str]) -> list[str]:
    if forks := names.forks_of(entry, recorded):
        return forks if len(forks) > 1 or entry not in recorded else [entry]
    if entry in recorded:
        return [entry]
    for pattern in (fnmatch.translate(entry), re.escape(entry.rstrip("/")) + "/.+"):
        if found := list(filter(re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch, recorded)):
            return found
    plain = [key for key in recorded if "/layer/" not in key and key not in ("step", "epoch")]
    close = difflib.get_close_matches(entry, recorded)
    hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"There are: {', '.join(plain[:30])}."
    raise ValueError(f"No metric called {entry!r} was recorded. {hint}")
