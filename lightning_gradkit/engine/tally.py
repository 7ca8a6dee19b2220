"""The numbers about one optimizer's gradients that all gradient callbacks share."""

import math
from collections import deque
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.devices import beside
from ..core.norms import combine
from ..core.storable import storable
from ..core.window import FOLD_EVERY, Window
from .step import StepRecord

_USUAL_SPAN = 9
_COLUMNS = 5  # the norm, whether it is not finite, whether the step is skipped, the norm after clipping, whether it cut


class Tally:
    """The window behind the ``grad/`` keys, and each tensor's usual norm, against which incidents compare."""

    def __init__(self) -> None:
        self.counts: Tensor | None = None  # non-finite and skipped steps before this window
        self.prefix = "grad/"
        self._window = Window()
        # Steps wait here, because making the rows of many costs no more than making one.
        self._host_rows: list[list[float]] = []
        self._device_steps: list[tuple[Tensor, ...]] = []  # the norm, whether it is finite, and what the clip did
        self._has_scaler = False
        self._edits = Window()  # the last two columns, where an edit on the device came after a guard's read
        self._recent: deque[Tensor] = deque(maxlen=_USUAL_SPAN)  # the per-tensor norms of healthy steps

    def add(self, step: StepRecord, p: float, clips: bool) -> None:
        self.prefix = f"grad/{step.key_infix}"
        if step.on_host:
            self._add_from_host(step, p, clips)
        else:
            self._add_from_device(step, p, clips)
        if len(self._host_rows) + len(self._device_steps) >= FOLD_EVERY:
            self._fold()

    def _add_from_host(self, step: StepRecord, p: float, clips: bool) -> None:
        norm = step.before.total(p).item()
        finite = step.finite.item()
        row = [norm, not finite, not step.taken, math.nan, math.nan]
        if finite and step.guarded and step.taken:
            self._learn_usual(step.before.per_tensor[2.0])
        if clips and finite and not step.vetoed:
            if (factor := _only_factor(step)) is not None:
                number = factor.item()
                row[3:] = norm * number, number < 1
            elif step.edited.present.is_cpu:
                row[3:] = map(float, _after_clipping(step, p))
            else:
                after, clipped = _after_clipping(step, p)
                self._edits.add(F.pad(torch.stack([after, clipped.to(after.dtype)]), (_COLUMNS - 2, 0), value=math.nan))
        self._host_rows.append(row)

    def _add_from_device(self, step: StepRecord, p: float, clips: bool) -> None:
        entry: tuple[Tensor, ...] = step.raw_norm(p), step.finite
        if clips:
            factor = _only_factor(step)
            entry += _after_clipping(step, p) if factor is None else (factor,)
        if self._device_steps and len(self._device_steps[0]) != len(entry):
            self._fold()
        self._has_scaler = step.scaler is not None
        self._device_steps.append(entry)

    def _fold(self) -> None:
        if self._host_rows:
            self._window.add_rows(torch.tensor(self._host_rows, dtype=torch.float64, device="cpu"))
            self._host_rows = []
        if self._device_steps:
            norm, finite, *clipping = map(torch.stack, zip(*self._device_steps, strict=True))
            self._device_steps = []
            nonfinite = (~finite).to(norm.dtype)
            skipped = nonfinite if self._has_scaler else torch.zeros_like(norm)  # no guard is there
            if len(clipping) == 1:
                clipping = [norm * clipping[0], clipping[0] < 1]
            clipping = [column.to(norm.dtype).where(finite, math.nan) for column in clipping]
            unmeasured = [torch.full_like(norm, math.nan)] * (2 - len(clipping))
            self._window.add_rows(torch.stack([norm, nonfinite, skipped, *clipping, *unmeasured], dim=1))

    def _whole_window(self) -> Window:
        self._fold()
        self._window.absorb(self._edits)
        return self._window

    def _learn_usual(self, norms: Tensor) -> None:
        if self._recent and self._recent[0].shape != norms.shape:
            self._recent.clear()
        self._recent.append(norms)

    def usual(self) -> Tensor | None:
        return torch.stack(list(self._recent)).median(0).values if self._recent else None

    def collect(self) -> dict[str, Tensor]:
        window = self._whole_window()
        if not window:
            return {}
        mean, maximum, count = window.pop()
        counts = (mean * count)[1:3].round()
        self.counts = counts if self.counts is None else counts + beside(self.counts, counts)
        values = {
            "norm": mean[0],
            "norm_max": maximum[0],
            "norm_clipped": mean[3],
            "clip_rate": mean[4],
            "nonfinite": self.counts[0],
            "skipped": self.counts[1],
        }
        return {self.prefix + name: value for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        window = self._whole_window().state_dict()
        return storable({"window": window, "counts": self.counts, "recent": list(self._recent), "prefix": self.prefix})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._whole_window().load_state_dict(state["window"])
        self.counts = state["counts"]
        self.prefix = state["prefix"]
        self._recent = deque((norms.cpu() for norms in state["recent"]), _USUAL_SPAN)


def _only_factor(step: StepRecord) -> Tensor | None:
    """The factor, if nothing was done but to multiply all gradients by it."""
    factor = step.factor
    return factor if factor is not None and factor.ndim == 0 and step.edited is step.before else None


def _after_clipping(step: StepRecord, p: float) -> tuple[Tensor, Tensor]:
    """The norm that the optimizer sees, and whether anything was cut."""
    factor = step.factor
    after = step.edited.per_tensor[p] if factor is None else step.edited.per_tensor[p] * factor
    before = step.before if step.edited is step.before else step.before.before_transfer()
    return combine(after, p), (after < before.per_tensor[p]).any()
