"""The few lines that GradKit prints at the end of a fit."""

import shlex
import time
from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from .engine import compat
from .engine.callback import KitCallback
from .engine.coordinator import members_of
from .engine.framework import pl
from .engine.incidents import Incident
from .engine.job import end_status
from .engine.outages import tolerate_outage
from .records.run_recorder import RunRecorder

_ACTIONS = {
    "nonfinite": "met {} non-finite step(s)",
    "nonfinite_loss": "met {} NaN loss(es) with finite gradients",
    "spike": "skipped {} spike(s)",
    "skipped": "skipped {} step(s) for your own guard",
    "rollback": "rolled back {} time(s)",
    "lr_change": "changed the learning rate {} time(s)",
    "stall": "saw {} stall(s)",
    "inexact_resume": "could not resume exactly",
}
_LONGEST_ERROR = 120


class Summary(KitCallback):
    """How the run ended, what the kit did, what it found, and how to see the report."""

    def __init__(self, has_checkup: bool = False) -> None:
        super().__init__()
        self.has_checkup = has_checkup
        self._begin()

    def _begin(self) -> None:
        self._started = time.monotonic()
        self._has_trained = False
        self._counts: Counter[str] = Counter()
        self._findings: dict[str, int] = {}  # the first step of each check
        self._loss: float | None = None

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._has_trained = True

    def write_row(self, trainer: pl.Trainer, step: int, row: Mapping[str, float]) -> None:
        self._loss = row.get("loss/mean", self._loss)

    def on_incident(self, trainer: pl.Trainer, incident: Incident) -> None:
        self._counts[incident.kind] += 1
        if incident.kind == "finding":
            self._findings.setdefault(str(incident.details.get("check", "finding")), incident.step)

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if trainer.is_global_zero and self._has_trained:
            lines = [self._ending(trainer, exception), self._actions(), *self._checkup(), *_report_command(trainer)]
            with tolerate_outage("Printing the summary"):
                print("\n  ".join(lines), flush=True)

    def _ending(self, trainer: pl.Trainer, exception: BaseException | None) -> str:
        status = end_status(trainer, exception)
        verb = status if status in ("finished", "failed") else f"was {status}"
        duration = timedelta(seconds=round(time.monotonic() - self._started))
        line = f"gradkit: the run {verb} at step {compat.logger_step(trainer)}, after {duration}."
        if self._loss is not None:
            line += f" Its last mean loss was {self._loss:.4g}."
        if status == "failed":
            cause = f"{type(exception).__name__}: {exception}".splitlines()[0]
            line += f" {cause[:_LONGEST_ERROR]}"
        return line

    def _actions(self) -> str:
        done = [text.format(self._counts[kind]) for kind, text in _ACTIONS.items() if self._counts[kind]]
        return f"The kit {', '.join(done)}." if done else "The kit met no bad step."

    def _checkup(self) -> list[str]:
        if not self._findings:
            return ["The checkup found nothing."] if self.has_checkup else []
        found = ", ".join(f"{check} (step {step})" for check, step in self._findings.items())
        return [f"Findings: {found}. The report says what to change."]


def _report_command(trainer: pl.Trainer) -> list[str]:
    folders = [each.folder for each in members_of(trainer, RunRecorder) if each.folder is not None]
    return [f"Report: python -m lightning_gradkit report {shlex.quote(each)}" for each in folders[:1]]
