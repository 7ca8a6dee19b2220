"""The record of something that changed a run unasked."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("lightning_gradkit")


@dataclass(frozen=True)
class Incident:
    """What happened, and where in the run. ``step`` is on the loggers' axis.

    ``details`` holds JSON values. Gradient incidents give ``loss``, ``norm``, ``usual_norm``, ``lr`` and
    ``layers``, each where it is known.
    """

    kind: str
    message: str
    step: int
    epoch: int
    batch_idx: int
    rank: int
    details: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time)


class Console:
    """Prints the first few incidents of each kind, then the 8th, the 16th and so on."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def show(self, incident: Incident) -> None:
        self._counts[incident.kind] += 1
        count = self._counts[incident.kind]
        if count <= 4 or count.bit_count() == 1:
            more = f" ({count} of this kind so far; not all are printed.)" if count >= 4 else ""
            log.warning("gradkit, step %d: %s%s", incident.step, incident.message, more)
