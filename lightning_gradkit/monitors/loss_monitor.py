"""Window means of the losses over all ranks."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core import arguments
from ..core.batch_size import sample_count
from ..core.devices import read_by_key
from ..core.storable import storable
from ..core.warning import warn
from ..engine import compat
from ..engine.callback import KitCallback, Metrics, states_under_other_keys
from ..engine.coordinator import callbacks_of, meetings_of, members_of, status_of
from ..engine.framework import pl, warn_on_rank_zero
from ..engine.gradient_callback import GradientCallback
from ..engine.patches import Hook
from ..engine.rows import gather_reports, ranks_per_batch
from .compat import require_logged_values, watch_empty_validations
from .learning_rates import note_rates
from .spikes import SpikeFinder
from .training_loss import BackwardLosses, Kinds, Loss, LossWindow, NormsByKind, is_scalar, mean_of
from .validation_loss import ValidationLoss

_MAX_OUTPUTS = 256  # a model may name its outputs after the step or the sample
_STEPS_BEFORE_WARNING = 100  # a loss may start late


def warn_of_unknown_size(batch: Any) -> None:
    warn_on_rank_zero(
        f"The size of a batch ({type(batch).__name__}) cannot be read, so samples are not counted. Pass "
        "count_samples, a function of the batch, to LossMonitor and SpeedMonitor."
    )


class LossMonitor(KitCallback):
    """Log means of what ``training_step`` and ``validation_step`` return. Non-finite values are left out.

    If ``training_step`` returns no loss under manual optimization, it is the sum of the backward passes that
    fed the step. Beside a ``GradMonitor`` and a ``RunRecorder``, it also finds the spikes for ``run.spikes``.

    ============================= ===============================================================
    ``loss/mean``, ``loss/max``   mean and largest finite loss of a batch, over the window and ranks
    ``loss/nonfinite``            batches so far with a non-finite loss, over all ranks
    ``loss/<output>/...``         ``mean`` and ``nonfinite`` of another entry of a returned dict
    ``loss/opt<k>/...``           the same, for the backward passes behind one of several optimizers
    ``loss/kind/<kind>/...``      the same, for one kind of batch
    ``grad/kind/<kind>/norm``     mean gradient norm of the steps that this kind fed
    ``loss/validation``           sample-weighted mean, and ``loss/validation/loader<i>`` with several
    ``loss/validation_nonfinite`` batches left out of it
    ``data/samples_seen``         over all ranks, since the start of the run
    ``lr/group<i>``               scheduled for the latest step; ``lr/opt<k>/group<i>`` with several optimizers
    ``weight_decay/group<i>``     likewise
    ``lr/max``                    the largest rate of any step in the window
    ============================= ===============================================================

    Args:
        outputs: The entries of a returned dict to log beside the loss. All floating-point scalars by default.
        group_by: A function that gives a batch's kind, such as "image" or "video", or None.
        count_samples: A function that gives a batch's size. By default its own length, or its first tensor's.
        prefix: Put before every key. Without one, a second monitor takes ``every<window>``.
        window_multiple: Makes the window this many times ``log_every_n_steps``.
        log_every_n_steps: The Trainer's by default.
    """

    kit_state_version = 3

    def __init__(
        self,
        *,
        outputs: str | Sequence[str] | None = None,
        group_by: arguments.BatchFunction | str | None = None,
        count_samples: arguments.BatchFunction | str | None = None,
        prefix: str | None = None,
        window_multiple: int = 1,
        log_every_n_steps: int | None = None,
    ) -> None:
        super().__init__(log_every_n_steps)
        self.outputs = None if outputs is None else arguments.listed(outputs)
        if not all(isinstance(name, str) and name for name in self.outputs or ()):
            raise ValueError(f"outputs takes keys of the dict that training_step returns, got {outputs!r}.")
        if prefix is not None and not (isinstance(prefix, str) and prefix.strip("/")):
            raise ValueError(f"prefix must be a word such as 'long', got {prefix!r}.")
        self.prefix = prefix and prefix.strip("/")
        self.group_by = arguments.function("group_by", group_by)
        self.count_samples = arguments.function("count_samples", count_samples)
        self.window_multiple = arguments.integer("window_multiple", window_multiple)
        self._key_prefix = ""
        self._is_main = True  # of several monitors, one logs the rates, samples and validation, and finds the spikes
        self._is_listed = False  # by the user, who then expects a loss. GradKit's own keeps quiet
        self._lowering: list[GradientCallback] = []  # those that may lower a rate for one step
        self.kit_reset()

    def kit_reset(self) -> None:
        self._window = LossWindow()
        self._kinds = Kinds(self.group_by)
        self._rates: dict[str, Tensor | float] = {}
        self._validation = ValidationLoss()
        self._backward_losses = BackwardLosses()
        self._spikes = SpikeFinder()
        self._returns_loss = False
        self._is_plain = False  # it returns a loss, and has no kinds
        self._output_keys: dict[Any, str] = {"loss": ""}  # the end of the metric key, by the output's name
        self._awaited = set(self.outputs or ["loss"])  # the outputs that have not come yet
        self._knows_batch_size = True

    def kit_identity(self) -> dict[str, Any]:
        if self.prefix:
            return {"prefix": self.prefix}
        multiple = {} if self.window_multiple == 1 else {"window_multiple": self.window_multiple}
        return {"log_every_n_steps": self.log_every_n_steps, **multiple} if self.log_every_n_steps else multiple

    def kit_log_interval(self, trainer: pl.Trainer) -> int:
        return super().kit_log_interval(trainer) * self.window_multiple

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [] if self.group_by is None or compat.is_deepspeed(trainer) else [NormsByKind()]

    def kit_attach(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        main = min(
            members_of(trainer, LossMonitor), key=lambda each: (bool(each.prefix), each.kit_log_interval(trainer))
        )
        self._is_main = main is self
        self._is_listed = self in callbacks_of(trainer, LossMonitor)
        prefix = self.prefix or ("" if self._is_main else f"every{self.kit_log_interval(trainer)}")
        self._key_prefix = prefix and f"{prefix}/"
        require_logged_values("LossMonitor", trainer)
        if trainer.state.fn == "validate":
            self._watch_empty_validations(trainer)

    def _watch_empty_validations(self, trainer: pl.Trainer) -> None:
        if self._is_main and meetings_of(trainer) is not None:
            watch_empty_validations("LossMonitor", trainer, partial(self._finish_validation, trainer), self.kit_undo)

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._backward_losses = BackwardLosses()
        members = members_of(trainer, GradientCallback)
        self._lowering = [
            each for each in members if type(each).kit_scheduled_rate is not GradientCallback.kit_scheduled_rate
        ]
        if self.group_by is not None and compat.is_deepspeed(trainer):
            warn("DeepSpeed keeps its gradients to itself: group_by splits the losses only.")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._window.ranks = trainer.world_size
        self._window.ranks_per_batch = ranks_per_batch(trainer)
        # This late, so that it waits for the other ranks after StepCheckpoint has, as it does with batches.
        self._watch_empty_validations(trainer)
        if self._is_main:
            self._spikes.start(trainer)
        if not pl_module.automatic_optimization:  # Lightning does not see the steps of a raw optimizer
            hook = Hook(partial(self._note_step, trainer))
            for optimizer in trainer.optimizers:
                with suppress(AttributeError):  # a wrapper that is no real Optimizer has no hooks
                    self.kit_undo.enter_context(optimizer.register_step_post_hook(hook))

    def kit_release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        self._lowering = []
        self._spikes.stop()
        if exception is None and status_of(trainer).finished_steps:
            self._warn_of_missing()

    # A training batch

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if not (self._returns_loss or pl_module.automatic_optimization):
            self._backward_losses.note_backward(trainer, loss)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        self._note_step(trainer, optimizer)
        if self._is_main:
            note_rates(self._rates, trainer.optimizers, optimizer, self._lowering)

    def _note_step(self, trainer: pl.Trainer, optimizer: Optimizer, *_: Any) -> None:
        if self._backward_losses.unstepped:
            self._backward_losses.note_step(trainer, optimizer)

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        # Nearly every batch brings just a loss, which Lightning has divided by the length of the accumulation.
        is_plain = self._is_plain and type(outputs) is dict and len(outputs) == 1 and "loss" in outputs
        if is_plain and (loss := mean_of(outputs["loss"])) is not None:
            loss = loss if trainer.accumulate_grad_batches == 1 else loss * trainer.accumulate_grad_batches
            self._window.own.add("loss", loss)
        else:
            loss = self._add_outputs(trainer, outputs, batch)
        if not self._is_main:
            return
        self._spikes.note_batch(batch_idx, loss)
        size = sample_count(batch, self.count_samples)
        if size is not None:
            self._window.own_samples += size
        elif batch is not None and self._knows_batch_size:
            self._knows_batch_size = False
            warn_of_unknown_size(batch)

    def _add_outputs(self, trainer: pl.Trainer, outputs: Any, batch: Any) -> Loss:
        """Returns the loss, or NaN if there is none."""
        means = self._window.own
        values = self._values_of(trainer, outputs)
        self._is_plain = self._returns_loss and self.group_by is None
        kind = None if self.group_by is None else self._kinds.add_batch(trainer, batch, means)
        for name, value in values.items():
            if name not in self._output_keys and len(self._output_keys) <= _MAX_OUTPUTS:
                self._output_keys[name] = f"/{name}"
            if (suffix := self._output_keys.get(name)) is not None:
                means.add(f"loss{suffix}", value)
                if kind is not None:
                    means.add(f"loss/kind/{kind}{suffix}", value)
        return values.get("loss", math.nan)

    def _values_of(self, trainer: pl.Trainer, outputs: Any) -> dict[Any, Loss]:
        """The batch's loss and its other outputs, by name."""
        values = {}
        for name, output in outputs.items() if isinstance(outputs, (dict, Mapping)) else ():
            wanted = name == "loss" or (is_scalar(output) if self.outputs is None else name in self.outputs)
            if wanted and (value := mean_of(output)) is not None:
                values[name] = value
        if "loss" in values:
            self._returns_loss = True
            if trainer.accumulate_grad_batches != 1:
                values["loss"] = values["loss"] * trainer.accumulate_grad_batches  # Lightning has divided it
        elif not self._returns_loss:
            values = {**self._backward_losses.pop(trainer), **values}
        if self._awaited and values:
            self._awaited -= {"loss"} if self.outputs is None else values.keys()
        return values

    # A row

    def kit_logs(self, key: str) -> bool:
        return key.startswith(f"{self._key_prefix}loss/") and key.endswith(("/mean", "/max", "/nonfinite"))

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        own = self._window.report(), self._spikes.read_losses()
        reports, step_losses = zip(*gather_reports(trainer, own, across_ranks), strict=True)
        self._spikes.judge(step_losses)
        row = self._window.pop_row(reports) | self._rates
        self._rates = {}
        if compat.logger_step(trainer) >= _STEPS_BEFORE_WARNING:
            self._warn_of_missing()
        return {self._key_prefix + key: value for key, value in row.items()}

    def _warn_of_missing(self) -> None:
        if self._awaited and self._is_main and self._is_listed:
            warn(
                f"LossMonitor has not seen {', '.join(sorted(self._awaited))} yet. It reads what training_step "
                "returns, and the losses of manual_backward: return the loss, or a dict of scalars."
            )
        self._awaited = set()

    # A validation

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._validation.start()

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._is_main or trainer.sanity_checking:
            return
        size = None if outputs is None else sample_count(batch, self.count_samples)
        had_loss = self._validation.add(trainer, outputs, 1 if size is None else size, dataloader_idx)
        if had_loss and size is None and self._is_listed and self._knows_batch_size:
            self._knows_batch_size = False
            warn("LossMonitor weighs batches of unknown size alike. Pass count_samples.")

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish_validation(trainer)

    def _finish_validation(self, trainer: pl.Trainer) -> None:
        if self._is_main and not trainer.sanity_checking:
            row = self._validation.finish(trainer, f"{self._key_prefix}loss/validation")
            self.kit_publish(trainer, row, compat.logger_step(trainer))

    # Stored state

    def kit_save_state(self) -> dict[str, Any]:
        return {
            "main": self._is_main,
            **self._window.state_dict([self._window.report()]),
            "usual": self._spikes.state_dict(),
            "rates": read_by_key(self._rates),
            "kinds": self._kinds.state_dict(),
            "returns_loss": self._returns_loss,
            "returns_score": self._validation.is_score,
        }

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A checkpoint holds rank 0's state only, and the other ranks have their own parts of the window."""
        if not self._kit_prepared:
            return
        own = self._window.report(), self._spikes.read_losses()
        meetings = meetings_of(trainer)
        of_all = None if meetings is None else meetings.hand_to_rank_zero(f"{self._key_prefix}loss", own)
        reports, step_losses = zip(*(of_all or [own]), strict=True)
        self._spikes.judge(step_losses)  # a kill may follow, and the resumed run does not repeat these steps
        state = checkpoint["callbacks"].get(self.state_key, {})
        state.update(storable({**self._window.state_dict(reports), "usual": self._spikes.state_dict()}))

    def kit_load_state(self, state: dict[str, Any]) -> None:
        """It keeps what ``on_train_start`` has set up, as a LearningRateFinder loads a checkpoint in mid-run."""
        self._window.load_state_dict(state)
        self._rates = dict(state["rates"])
        self._spikes.load_state_dict(state.get("usual", {}))  # since version 3
        self._kinds.load_state_dict(state.get("kinds"))  # these three since version 2
        self._returns_loss = state.get("returns_loss", False)
        self._is_plain = False
        self._validation.is_score = state.get("returns_score")

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The window is part of the state's key, and the counts must survive a resume with another one.
        for state in states_under_other_keys(self, checkpoint):
            if self._is_main and state.get("main"):
                self.load_state_dict(state)

    def kit_save_rank_state(self) -> dict[str, Any]:
        """For ExactResume, which gives each rank its own back."""
        unstepped = read_by_key(self._backward_losses.unstepped)
        return {**self._window.rank_state(), "kinds": self._kinds.state_dict(), "unstepped": unstepped}

    def kit_load_rank_state(self, state: dict[str, Any]) -> None:
        self._window.load_rank_state(state)
        self._kinds.load_state_dict(state["kinds"])
        self._backward_losses.unstepped = dict(state.get("unstepped", {}))
