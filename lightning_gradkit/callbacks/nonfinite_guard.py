"""Surviving NaN and inf gradients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..core import arguments
from ..core.gradients import as_real
from ..core.names import short_list
from ..runtime.guard import Guard
from ..runtime.step import GradientStep

_PARAMETERS_RECORDED = 50


class NonFiniteGuard(Guard):
    """Keep NaN and inf gradients away from the weights, on all ranks together.

    Under a GradScaler, an overflow at a scale above 1 is the scaler's search for its scale: the step is skipped
    and counted, whatever the policy, but it is no incident and no error.

    Args:
        policy: ``skip`` the step, ``zero`` the bad entries and take it, or ``raise`` a FloatingPointError.
        max_consecutive: Raise a FloatingPointError at this many bad steps in a row.
        restore_buffers: Undo what a bad batch did to buffers such as BatchNorm's. It keeps one copy of them.
        save_batches: True or a folder, to save the first five offending batches.
        locate: Run a bad batch again to name the first module whose output or gradient was non-finite.
    """

    def __init__(
        self,
        policy: str = "skip",
        *,
        max_consecutive: int = 25,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local, restore_buffers, save_batches, locate)
        self.policy = arguments.choice("policy", policy, ("skip", "zero", "raise"))
        self.max_consecutive = arguments.integer("max_consecutive", max_consecutive)
        self.reset()

    def reset(self) -> None:
        self._in_a_row: dict[int, int] = {}

    def judge(self, step: GradientStep) -> bool:
        index = step.optimizer_index
        if step.finite:
            self._in_a_row[index] = 0
            return False
        if step.is_scale_search:
            return True
        count = self._in_a_row[index] = self._in_a_row.get(index, 0) + 1
        bad = (~step.before.per_tensor[2.0].isfinite()).nonzero().flatten().tolist()
        names = [step.layout.names[slot] for slot in bad]
        zeroes = self.policy == "zero" and step.scaler is None and count < self.max_consecutive
        stops = self.policy == "raise" or count >= self.max_consecutive
        if self.policy == "raise":
            action = "Use NonFiniteGuard(policy='skip') to train on past such steps."
        elif stops:
            action = (
                f"That makes {count} steps in a row, so training stops. Check the data, the loss and the "
                "learning rate; NonFiniteGuard(locate=True) names the module, and max_consecutive sets this limit."
            )
        else:
            action = "The bad entries were set to zero." if zeroes else "The step was skipped."
        message = f"Non-finite gradients in {short_list(names)}. {action}"
        error = FloatingPointError if stops else None
        self.flag(step, "nonfinite", message, error, parameters=names[:_PARAMETERS_RECORDED])
        return not zeroes

    def edit(self, step: GradientStep) -> bool:
        if step.finite:
            return False
        for gradient in as_real(step.gradients):
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        return True

    def save_state(self) -> dict[str, Any]:
        return {"in_a_row": dict(self._in_a_row)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._in_a_row = dict(state["in_a_row"])

    save_statistics, load_statistics = save_state, load_state  # type: ignore[assignment]
