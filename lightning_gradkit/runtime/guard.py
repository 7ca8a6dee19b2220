"""The base of the callbacks that skip steps, and the incidents by which they explain themselves."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..core import arguments
from ..core.norms import combine
from .evidence import Evidence
from .framework import pl
from .layouts import has_ranks
from .pipeline import GradientCallback
from .step import GradientStep

_LAYERS_NAMED = 3


class Guard(GradientCallback):
    """A gradient callback that judges on the host and reports what it did through ``flag``."""

    guards = True

    def __init__(
        self,
        optimizers: int | Sequence[int] | None,
        log_every_n_steps: int | None,
        rank_local: str | Sequence[str] | None,
        restore_buffers: bool = True,
        save_batches: bool | str | Path = False,
        locate: bool = False,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local)
        self.restore_buffers = arguments.flag("restore_buffers", restore_buffers)
        self._evidence = Evidence(save_batches, arguments.flag("locate", locate))
        self._flagged: list[tuple[GradientStep, str, str, dict[str, Any], type[Exception] | None]] = []

    def describe(self, step: GradientStep) -> dict[str, Any]:
        """The details that every gradient incident has."""
        details = {
            "optimizer": step.optimizer_index,
            "loss": step.loss,
            "norm": step.total_norm().item(),
            "lr": step.learning_rate,
        }
        norms, usual = step.before.per_tensor[2.0], self.shared.tallies[step.optimizer_index].usual
        if usual is None or usual.shape != norms.shape:
            growth = norms.where(~norms.isfinite(), 0)
        else:
            details["usual_norm"] = level = combine(usual, 2.0).item()
            growth = norms / (usual + 1e-3 * level + 1e-30)  # a tensor near zero must not win on noise
        ranked = growth.nan_to_num(math.inf, math.inf).sort(descending=True, stable=True)
        top = zip(ranked.indices[:_LAYERS_NAMED].tolist(), ranked.values.tolist(), strict=False)
        details["layers"] = {step.layout.names[slot]: ratio for slot, ratio in top if ratio > 1}
        return {name: value for name, value in details.items() if value is not None}

    def flag(
        self, step: GradientStep, kind: str, message: str, stop: type[Exception] | None = None, **details: Any
    ) -> None:
        """Report this step, and then raise ``stop`` if given. All ranks must call it together."""
        self._flagged.append((step, kind, message, self.describe(step) | details, stop))
        if not self._evidence.locate:  # a replay has to wait until the batch is over
            step.error = self._deliver(step.trainer) or step.error

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._evidence.remember(trainer, batch, batch_idx)

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.shared.end_batch()
        if error := self._deliver(trainer):
            raise error
        if self.shared.steps:
            self._evidence.forget()

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._flagged = []
        self._evidence.forget()
        self._evidence.saved = 0

    def _deliver(self, trainer: pl.Trainer) -> Exception | None:
        while self._flagged:
            step, kind, message, details, stop = self._flagged.pop(0)
            source = None
            if self._evidence.locate and not step.finite:
                with self.shared.paused():
                    source = self._evidence.replay(trainer)
            rank = 0
            if has_ranks(trainer):
                rank, details["loss"], source = _rank_at_fault(step, source)
            if source is not None:
                details["module"], where = source
                message += f" {where}"
            if (path := self._evidence.save(trainer, rank)) is not None:
                details["batch_path"] = path
                message += f" The batch is saved in {path}."
            self.report(trainer, kind, message, rank=rank, **details)
            if stop is not None:
                return stop(message)
        return None


def _rank_at_fault(
    step: GradientStep, source: tuple[str, str] | None
) -> tuple[int, float | None, tuple[str, str] | None]:
    """The rank with the worst loss, and what it saw. A collective, but only on a step that went wrong."""
    seen: list[Any] = [None] * step.trainer.world_size
    dist.all_gather_object(seen, (None if step.own_loss is None else step.own_loss.item(), source))

    def badness(rank: int) -> tuple[bool, bool, float]:
        loss, found = seen[rank]
        broken = loss is not None and not math.isfinite(loss)
        return broken, found is not None, 0.0 if broken else -math.inf if loss is None else loss

    rank = max(range(len(seen)), key=badness)
    return rank, *seen[rank]
