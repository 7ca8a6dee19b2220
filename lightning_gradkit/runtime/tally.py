"""The numbers about one optimizer's gradients that all gradient callbacks share."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core.norms import combine
from ..core.window import Window
from .step import GradientStep

_USUAL_RATE = 0.05


class Tally:
    """The window behind the ``grad/`` keys, and each tensor's usual norm, against which incidents compare."""

    def __init__(self) -> None:
        self.window = Window()  # norm, non-finite, skipped, norm after clipping, clipped
        self.counts: Tensor | None = None  # non-finite and skipped steps before this window
        self.usual: Tensor | None = None
        self.prefix = "grad/"

    def add(self, step: GradientStep, p: float, clips: bool) -> None:
        self.prefix = f"grad/{step.key_infix}"
        norm = step.total_norm(p)
        after, clipped = _after_clipping(step, p) if clips and not step.vetoed else (None, None)
        if step.on_host:  # Python numbers are several times cheaper than tensor operations
            row = [norm.item(), not step.finite.item(), not step.taken, math.nan, math.nan]
            if after is not None and clipped is not None and not row[1]:
                row[3:] = after.item(), clipped.item()
            self.window.add(torch.tensor(row, dtype=torch.float64, device="cpu"))
            return
        clipping = norm.new_full((2,), math.nan)
        if after is not None and clipped is not None:
            clipping = torch.stack([after, clipped.to(norm.dtype)]).where(step.finite, math.nan)
        flags = torch.stack([~step.finite, step.skipped]).to(norm.dtype)
        self.window.add(torch.cat([norm[None], flags, clipping]))

    def learn_usual(self, step: GradientStep) -> None:
        norms = step.before.per_tensor[2.0]
        if self.usual is None or self.usual.shape != norms.shape:
            self.usual = norms
        else:  # capped, so that one spike that was let through does not become the yardstick
            capped = norms.minimum(self.usual * 10).where(self.usual > 0, norms)
            self.usual = self.usual.lerp(capped, _USUAL_RATE)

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
        return {"window": window, "counts": self.counts, "usual": self.usual, "prefix": self.prefix}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.window.load_state_dict(state["window"])
        self.counts, self.prefix = state["counts"], state["prefix"]
        self.usual = None if state["usual"] is None else state["usual"].cpu()


def _after_clipping(step: GradientStep, p: float) -> tuple[Tensor, Tensor]:
    """The norm that the optimizer sees, and whether anything was cut."""
    factor = step.factor
    if factor is not None and factor.ndim == 0 and step.edited is step.before:
        return step.total_norm(p) * factor, factor < 1
    before = step.before.per_tensor[p]
    after = step.edited.per_tensor[p].to(before) * (1 if factor is None else factor.to(before))
    return combine(after, p), (after < before).any()
