"""Groups incidents that belong together, such as a streak of spikes with its trial and its rollback."""

from collections import Counter
from dataclasses import dataclass, field

from .data import RunData

FINDING = "finding"
CHECKS_NOT_RUN = "checks_not_run"
COLORS = {
    "nonfinite": "#d62728",
    "spike": "#e69f00",
    "new_level": "#17becf",
    "trial": "#c2a5cf",
    "rollback": "#7b3294",
    "lr_change": "#8c564b",
    "stall": "#000000",
}

_GAP_STEPS = 10
# From the mildest to the gravest. An episode is named after its gravest.
_INSTABILITIES = ("lr_change", "trial", "spike", "new_level", "nonfinite", "rollback")
_NAMES = {
    "nonfinite": ("non-finite step", "non-finite steps"),
    "spike": ("spike", "spikes"),
    "new_level": ("lasting change of level", "lasting changes of level"),
    "trial": ("trial of earlier weights", "trials of earlier weights"),
    "rollback": ("rollback", "rollbacks"),
    "lr_change": ("change of the learning rate by the kit", "changes of the learning rate by the kit"),
    "nonfinite_loss": ("non-finite loss", "non-finite losses"),
    "skipped": ("step skipped by your guard", "steps skipped by your guard"),
    "stall": ("stall", "stalls"),
}
_ADVICE = {
    "nonfinite": "To find the operation and keep the batch, add NonFiniteGuard(locate=True, save_batches=True).",
    "spike": "Look at the data of these steps, and lower the learning rate if spikes grow frequent.",
    "new_level": "Check what changed there: the data, the loss or the schedule.",
    "trial": "If this recurs, look at the data of these steps.",
    "rollback": "Check the learning rate and the data just before it.",
    "lr_change": "Start the next run with a lower learning rate.",
    "stall": "Check the data loader, the storage and the other ranks at that time.",
    "nonfinite_loss": "Look for a batch whose targets are all masked.",
    "skipped": "If that is too often, loosen the guard's limit.",
    "inexact_resume": "For the ways to an exact resume, see docs/resume.md.",
    "loss_gradient_zero": "Check that this loss depends on the layer that is probed.",
    "loss_weight_kept": "Look for a loss term that overflows.",
}


@dataclass
class Episode:
    first: int
    last: int
    kind: str  # its gravest
    message: str  # of the first incident of that kind
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def steps(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}"

    @property
    def summary(self) -> str:
        return ", ".join(counted(kind, count) for kind, count in self.counts.items())


class Episodes:
    """Takes incidents in the order of their steps. Findings are no events, and are passed over."""

    def __init__(self) -> None:
        self.all: list[Episode] = []
        self._open: dict[str, Episode] = {}

    def add(self, step: int, kind: str, message: str) -> None:
        if kind in (FINDING, CHECKS_NOT_RUN):
            return
        family = _INSTABILITIES[0] if kind in _INSTABILITIES else kind
        episode = self._open.get(family)
        if episode is None or step - episode.last > _GAP_STEPS:
            episode = Episode(step, step, kind, message)
            self._open[family] = episode
            self.all.append(episode)
        elif kind != episode.kind and _INSTABILITIES.index(kind) > _INSTABILITIES.index(episode.kind):
            episode.kind = kind
            episode.message = message
        episode.last = max(episode.last, step)
        episode.counts[kind] += 1


def episodes_of(run: RunData) -> list[Episode]:
    episodes = Episodes()
    for step, kind, message in zip(*(run.incidents[name] for name in ("step", "kind", "message")), strict=True):
        episodes.add(step, kind, message)
    return episodes.all


def counted(kind: str, count: int) -> str:
    one, many = _NAMES.get(kind, (f"{kind} incident", f"{kind} incidents"))
    return f"one {one}" if count == 1 else f"{count} {many}"


def advice(kind: str) -> str:
    return _ADVICE.get(kind, "See run.incidents for the details.")
