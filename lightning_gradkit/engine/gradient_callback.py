"""The base of all gradient callbacks. The first of them in a Trainer runs the shared pass for all."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..core import arguments
from .callback import KitCallback, Metrics, callbacks_of
from .framework import pl
from .gradient_pass import GradientPass
from .step import GradientStep

_SHARED = "gradient_tallies"
_SHARED_KEY = re.compile(r"grad/(opt\d+/)?(norm|norm_max|norm_clipped|clip_rate|nonfinite|skipped)")


class GradientCallback(KitCallback):
    """Takes part in the pass over the gradients through ``judge``, ``edit``, ``propose`` and ``observe``.

    Args:
        optimizers: The indices of the optimizers to act on. All by default.
        log_every_n_steps: The Trainer's by default.
        rank_local: Names or patterns of the modules and parameters that differ from rank to rank, such as
            experts or pipeline stages. Naming them on one callback is enough.
    """

    measures: ClassVar[bool] = True  # needs the norms
    clips: ClassVar[bool] = False
    guards: ClassVar[bool] = False  # needs the norms on the host
    needs_mean_loss: ClassVar[bool] = False  # needs the same loss on all ranks
    edit_order: ClassVar[int] = 0  # edits do not commute, so they run in a fixed order
    norm_type: float | None = None
    restore_buffers = False

    def __init__(
        self,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(log_every_n_steps)
        indices = {arguments.integer("optimizers", index, at_least=0) for index in arguments.listed(optimizers)}
        if optimizers is not None and not indices:
            raise ValueError("optimizers is empty. Give indices such as [0], or None for all.")
        self.optimizers = None if optimizers is None else sorted(indices)
        self.rank_local = arguments.patterns("rank_local", rank_local)
        self.shared = GradientPass()

    def judge(self, step: GradientStep) -> bool:
        """Return True to skip the step. All ranks must return the same."""
        return False

    def edit(self, step: GradientStep) -> bool:
        """Change ``step.gradients`` in place, and return True to have them measured again."""
        return False

    def propose(self, step: GradientStep) -> Tensor | None:
        """Return a factor of at most 1, global or per tensor. The smallest is applied."""
        return None

    def observe(self, step: GradientStep) -> None:
        """Read the finished record."""

    def covers(self, optimizer_index: int) -> bool:
        return self.optimizers is None or optimizer_index in self.optimizers

    def scheduled_rate(self, index: int, group: dict[str, Any]) -> Any:
        """A group's rate as its scheduler set it, even while this callback lowers it."""
        return None

    def parameter_names(self, trainer: pl.Trainer) -> list[str]:
        """Those of the covered optimizers, on all ranks. Known from ``on_fit_start`` on."""
        indices = filter(self.covers, range(len(trainer.optimizers)))
        return [name for index in indices for name in self.shared.layout(trainer, index).names]

    def identity(self) -> dict[str, Any]:
        settings = {
            "optimizers": self.optimizers,
            "norm_type": None if self.norm_type == 2 else self.norm_type,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        tallies = [tally for index, tally in self.shared.tallies.items() if self.measures and self.covers(index)]
        return {key: value for tally in tallies for key, value in tally.collect().items()}

    def logs(self, key: str) -> bool:
        return self.measures and _SHARED_KEY.fullmatch(key) is not None

    def write_row(self, trainer: pl.Trainer, step: int, row: Mapping[str, float]) -> None:
        if self._runs_the_pass(trainer):
            self.shared.warn_if_unguarded(row)

    def state_dict(self) -> dict[str, Any]:
        # Each keeps the shared part, so that it survives whichever callbacks a resumed run drops.
        shared = {"version": self.state_version, _SHARED: self.shared.state_dict()} if self.measures else {}
        return {**super().state_dict(), **shared}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if _SHARED in state_dict:
            self.shared.load_state_dict(state_dict[_SHARED])

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The counts also go on under another state_key, as with a new max_norm or another clipper.
        for state in checkpoint["callbacks"].values():
            if isinstance(state, dict) and _SHARED in state and state["version"] <= self.state_version:
                self.shared.load_state_dict(state[_SHARED])

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._check_trainer(trainer)
            if self._has_run and trainer.global_step == 0:
                self.shared = GradientPass()
            self.shared = callbacks_of(trainer, GradientCallback)[0].shared
        super().setup(trainer, pl_module, stage)

    def _check_trainer(self, trainer: pl.Trainer) -> None:
        name = type(self).__name__
        if self.measures and isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(
                f"{name} cannot work under DeepSpeed, which keeps the gradients to itself. Use DeepSpeed's own "
                "gradient_clipping, or FSDPStrategy or ModelParallelStrategy."
            )
        if self.clips and trainer.gradient_clip_val:
            raise ValueError(
                f"{name} and Trainer(gradient_clip_val={trainer.gradient_clip_val}) would both clip. "
                "Remove gradient_clip_val."
            )
        if self.guards and trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            raise ValueError(
                f'Trainer(gradient_clip_algorithm="value") fails on a step that {name} has skipped. Remove it and '
                f"gradient_clip_val, and add ValueClip({trainer.gradient_clip_val}) to the callbacks."
            )

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        name, count = type(self).__name__, len(trainer.optimizers)
        if self.optimizers and self.optimizers[-1] >= count:
            raise ValueError(
                f"{name}(optimizers={self.optimizers}) names an optimizer that does not exist: "
                f"configure_optimizers returned {count}, and indices start at 0."
            )
        for index, optimizer in enumerate(trainer.optimizers):
            if self.measures and self.covers(index) and isinstance(optimizer, LBFGS):
                raise ValueError(
                    f"{name} cannot work with LBFGS, which evaluates many gradients in one step. Use another "
                    "optimizer, or leave this one out with optimizers=[...]."
                )
        if self._runs_the_pass(trainer):
            self.shared.open(trainer, callbacks_of(trainer, GradientCallback))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self.shared.members:  # the Tuner trains before on_fit_start
            self.shared.open(trainer, callbacks_of(trainer, GradientCallback))
        if self._runs_the_pass(trainer):
            self.shared.start_batch(trainer)

    @torch.compiler.disable  # manual optimization calls these two hooks from inside a compiled training_step
    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._runs_the_pass(trainer):
            self.shared.note_backward(trainer, loss)

    @torch.compiler.disable
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._runs_the_pass(trainer):
            self.shared.run(trainer, optimizer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.shared.end_batch()
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _runs_the_pass(self, trainer: pl.Trainer) -> bool:
        if self.shared.members:
            return self.shared.members[0] is self
        return next(iter(callbacks_of(trainer, GradientCallback)), self) is self

    def _finish(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        try:
            super()._finish(trainer, exception)
        finally:
            self.shared.close()


def steps_of_batch(trainer: pl.Trainer) -> list[GradientStep]:
    """The optimizer steps of the current or latest batch. Empty without a gradient callback."""
    members = callbacks_of(trainer, GradientCallback)
    return members[0].shared.steps if members else []
