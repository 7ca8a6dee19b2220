"""The numbers about one optimizer's gradients that all gradient callbacks share."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..core.devices import beside, number_if_free
from ..core.norms import combine
from ..core.window import Window
from .step import StepRecord

_USUAL_SPAN = 9


class Tally:
    """The window behind the ``grad/`` keys, and each tensor's usual norm, against which incidents compare."""

    def __init__(self) -> None:
        self.window = Window()  # norm, non-finite, skipped, norm after clipping, clipped
        self.counts: Tensor | None = None  # non-finite and skipped steps before this window
        self._recent: deque[Tensor] = deque(maxlen=_USUAL_SPAN)  # the per-tensor norms of healthy steps
        self.prefix = "grad/"

    def add(self, step: StepRecord, p: float, clips: bool) -> None:
        self.prefix = f"grad/{step.key_infix}"
        norm = step.raw_norm(p)
        after, clipped = _after_clipping(step, p) if clips and not step.vetoed else (None, None)
        device_side = step.edited.present  # after an edit, a guard's copy on the host is out of date
        if step.on_host and device_side.device == norm.device:
            row = [norm.item(), not step.finite, not step.taken, math.nan, math.nan]
            if after is not None and clipped is not None and not row[1]:
                row[3:] = float(after), float(clipped)
            self.window.add(torch.tensor(row, dtype=torch.float64, device="cpu"))
            return
        flags = torch.stack([~step.finite, step.skipped]).to(norm.dtype)
        head = beside(torch.cat([norm[None], flags]), device_side)
        clipping = head.new_full((2,), math.nan)
        if after is not None and clipped is not None:
            clipping = torch.stack([after, clipped.to(head.dtype)]).where(head[1] == 0, math.nan)
        self.window.add(torch.cat([head, clipping]))

    def learn_usual(self, step: StepRecord) -> None:
        norms = step.before.per_tensor[2.0]
        if self._recent and len(self._recent[0]) != len(norms):
            self._recent.clear()
        self._recent.append(norms)

    def usual(self) -> Tensor | None:
        return torch.stack(list(self._recent)).median(0).values if self._recent else None

    def collect(self) -> dict[str, Tensor]:
        if not self.window:
            return {}
        mean, maximum, count = self.window.pop()
        counts = (mean * count)[1:3].round()
        self.counts = counts if self.counts is None else counts + self.counts.to(counts)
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
        window = self.window.state_dict()
        return {"window": window, "counts": self.counts, "recent": list(self._recent), "prefix": self.prefix}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.window.load_state_dict(state["window"])
        self.counts, self.prefix = state["counts"], state["prefix"]
        self._recent = deque((norms.cpu() for norms in state["recent"]), _USUAL_SPAN)


def _after_clipping(step: StepRecord, p: float) -> tuple[Any, Any]:
    """The norm that the optimizer sees, and whether anything was cut."""
    factor = step.factor
    if factor is not None and factor.ndim == 0 and step.edited is step.before:
        applied = number_if_free(factor)
        return number_if_free(step.raw_norm(p)) * applied, applied < 1
    after = step.edited.per_tensor[p] * (1 if factor is None else factor)
    return combine(after, p), (after < beside(step.before.per_tensor[p], after)).any()
