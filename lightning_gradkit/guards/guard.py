"""The base of the callbacks that skip steps, and the incidents by which they explain themselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ..core import arguments
from ..core.names import short_list
from ..core.norms import combine
from ..engine.collectives import gather_objects, has_ranks
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback, steps_of_batch
from ..engine.step import StepRecord
from .bad_batches import KeptBatches
from .nan_search import Cause, find_cause

_MOST_TRACES = 5  # of a fit
_LAYERS_NAMED = 3
_PARAMETERS_RECORDED = 50
_NOISE_SHARE = 1e-3  # of the usual total norm: a tensor near zero must not seem to have grown most
_TINY_NORM = 1e-30


@dataclass
class _Report:
    """An incident that has yet to be raised. For a non-finite step, ``message`` says only what was done."""

    step: StepRecord
    kind: str
    message: str
    details: dict[str, Any]
    stops: bool

    @property
    def is_nonfinite(self) -> bool:
        return self.kind in ("nonfinite", "nonfinite_loss")

    def text(self, cause: Cause | None) -> str:
        """What happened, where, and what was done."""
        if not self.is_nonfinite:
            return self.step.message_prefix + self.message
        is_found = cause is not None and cause.is_found
        what = "Non-finite gradients" if self.kind == "nonfinite" else "The loss was NaN"
        if self.kind == "nonfinite" and (self.stops or not is_found):
            what += f" in {short_list(self.details['parameters'], 3)}"
        why = "." if cause is None else f": {cause.text}" if is_found else f". {cause.text}"
        return f"{self.step.message_prefix}{what}{why} {self.message}"


class Guard(GradientCallback):
    """A gradient callback that judges on the host, and deals with non-finite steps unless another guard does."""

    kit_guards = True
    kit_nonfinite_rank: ClassVar[int] = 1  # of the guards on an optimizer, the lowest deals with non-finite steps
    policy = "skip"
    max_consecutive = 25

    def __init__(
        self,
        optimizers: int | Sequence[int] | None,
        log_every_n_steps: int | None,
        rank_local: str | Sequence[str] | None,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
        joint: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, joint)
        self.save_batches = arguments.flag_or_folder("save_batches", save_batches)
        self.locate = arguments.flag("locate", locate)
        self.restore_buffers = arguments.flag("restore_buffers", restore_buffers)
        self._batches = KeptBatches()
        self._has_stepped = True  # in the latest batch
        self._traces_left = 0
        self._waiting: list[_Report] = []
        self.kit_reset()

    def kit_reset(self) -> None:
        super().kit_reset()
        self._in_a_row: dict[int, int] = {}  # the non-finite steps, by optimizer

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._traces_left = _MOST_TRACES if self.locate else 0

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._traces_left:
            self._batches.note_epoch_start(trainer)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._traces_left:
            self._batches.note_epoch_start(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._has_stepped:  # not sooner, as a step's verdict may come after its batch has ended
            self._batches.forget()
        if self._traces_left or self.save_batches:
            self._batches.keep(trainer, batch, batch_idx, at_any_size=bool(self.save_batches))

    def judge(self, step: StepRecord) -> bool:
        if not step.finite:
            return self._is_in_charge(step) and self._judge_nonfinite(step)
        self._in_a_row[step.optimizer_index] = 0
        # This rank's own loss may lie on the device, so the mean is asked first.
        if math.isnan(step.loss or 0) and math.isnan(step.own_loss or 0) and self._is_in_charge(step):
            self._report(step, "nonfinite_loss", "Its gradients are finite, so the step was taken.")
        return False

    def _is_in_charge(self, step: StepRecord) -> bool:
        return min(_guards_of(step), key=lambda guard: guard.kit_nonfinite_rank) is self

    def _judge_nonfinite(self, step: StepRecord) -> bool:
        if step.is_scale_search:
            return True
        count = self._in_a_row.get(step.optimizer_index, 0) + 1
        self._in_a_row[step.optimizer_index] = count
        stops = self.policy == "raise" or count >= self.max_consecutive
        zeroes = self.policy == "zero" and step.scaler is None and not stops
        if self.policy == "raise":
            action = "NonFiniteGuard(policy='skip') would train on past such steps."
        elif stops:
            action = f"That makes {count} steps in a row, so training stops; max_consecutive sets this limit."
        else:
            action = "The bad entries were set to zero." if zeroes else "The step was skipped."
        bad = (~step.before.per_tensor[2.0].isfinite()).nonzero().flatten().tolist()
        names = [step.layout.names[slot] for slot in bad[:_PARAMETERS_RECORDED]]
        self._report(step, "nonfinite", action, stops, parameters=names)
        return not zeroes

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._has_stepped = bool(steps_of_batch(trainer))
        if self._waiting:
            self._deliver_waiting()

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        for report in self._waiting:  # an error has ended the batch
            self.kit_report(trainer, report.kind, report.text(None), **report.details)
        self._waiting = []
        self._batches = KeptBatches()

    # Incidents

    def _report(self, step: StepRecord, kind: str, message: str, stops: bool = False, **details: Any) -> None:
        """Raise an incident, and if it ``stops`` a FloatingPointError. All ranks that make the step must call it."""
        report = _Report(step, kind, message, self._describe(step) | details, stops)
        # A trace waits until the batch is over and its buffers are back. Every rank waits alike.
        if report.is_nonfinite and not step.is_late and any(guard.locate for guard in _guards_of(step)):
            self._waiting.append(report)
        else:
            step.error = self._deliver(report) or step.error

    def _describe(self, step: StepRecord) -> dict[str, Any]:
        """The details that every gradient incident has."""
        details: dict[str, Any] = {
            "optimizer": step.optimizer_index,
            "loss": step.loss,
            "norm": step.raw_norm().item(),
            "lr": min(guard._rate_in_effect(step) for guard in _guards_of(step)),
        }
        norms = step.before.per_tensor[2.0]
        usual = self._kit_tallies[step.optimizer_index].usual()
        if usual is None or usual.shape != norms.shape:
            growth = norms.where(~norms.isfinite(), 0)
        else:
            details["usual_norm"] = combine(usual, 2.0).item()
            growth = norms / (usual + _NOISE_SHARE * details["usual_norm"] + _TINY_NORM)
        ranked = growth.nan_to_num(math.inf, math.inf).sort(descending=True, stable=True)
        top = zip(ranked.indices[:_LAYERS_NAMED].tolist(), ranked.values.tolist(), strict=False)
        details["layers"] = {step.layout.names[slot]: ratio for slot, ratio in top if ratio > 1}
        return {name: value for name, value in details.items() if value is not None}

    def _rate_in_effect(self, step: StepRecord) -> float:
        return step.learning_rate

    def _deliver_waiting(self) -> None:
        while self._waiting:
            if error := self._deliver(self._waiting.pop(0)):
                raise error

    def _deliver(self, report: _Report) -> FloatingPointError | None:
        """Trace the step, find the rank at fault, save its batches, and raise the incident."""
        step = report.step
        details = report.details
        # Only one guard reports a non-finite step, so it does what any of them was asked for.
        guards = _guards_of(step) if report.is_nonfinite else [self]
        cause = None
        if report.is_nonfinite and (tracer := next((guard for guard in guards if guard._traces_left), None)):
            tracer._traces_left -= 1
            cause = find_cause(step.trainer, tracer._batches)
        rank = step.trainer.global_rank
        is_local = report.kind == "nonfinite_loss" or is_private(step)
        if has_ranks(step.trainer) and not is_local:
            rank, details["loss"], cause = _rank_at_fault(step, cause)
        message = report.text(cause)
        saver = next((guard for guard in guards if guard.save_batches and not is_local), None)
        if saver is not None and (path := saver._batches.save(step, saver.save_batches, rank)):
            details["batch_path"] = path
            message += f" The batch is saved in {path}."
        if cause is not None:
            details |= cause.details
            message += f" {cause.advice}"
        self.kit_report(step.trainer, report.kind, message, local=is_local, rank=rank, **details)
        return FloatingPointError(message) if report.stops else None

    # Stored state

    def kit_save_statistics(self) -> Any:
        return {"in_a_row": dict(self._in_a_row)}

    def kit_load_statistics(self, statistics: Any) -> None:
        self._in_a_row = dict(statistics["in_a_row"])

    def kit_save_state(self) -> dict[str, Any]:
        return self.kit_save_statistics()

    def kit_load_state(self, state: dict[str, Any]) -> None:
        self.kit_load_statistics(state)


def is_private(step: StepRecord) -> bool:
    """Whether other ranks may not make this step."""
    return has_ranks(step.trainer) and not step.is_shared


def _guards_of(step: StepRecord) -> list[Guard]:
    return [guard for guard in members_of(step.trainer, Guard) if guard.kit_covers(step.optimizer_index)]


def _rank_at_fault(step: StepRecord, cause: Cause | None) -> tuple[int, float | None, Cause | None]:
    """The rank that found a cause or has the worst loss, and what it saw. A collective, but only on a bad step."""
    seen = gather_objects((None if step.own_loss is None else float(step.own_loss), cause))

    def badness(rank: int) -> tuple[bool, float]:
        loss, found = seen[rank]
        height = -math.inf if loss is None else loss if math.isfinite(loss) else math.inf
        return found is not None and found.is_found, height

    rank = max(range(len(seen)), key=badness)
    return rank, *seen[rank]
