"""Window means of the losses over all ranks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import arguments, devices
from ..core.batch_size import sample_count
from ..engine import compat
from ..engine.callback import KitCallback, states_under_other_keys
from ..engine.coordinator import members_of
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback
from ..engine.member import Member, Metrics
from .compat import checkpoint_is_due
from .kinds import Kinds, NormsByKind
from .learning_rates import LearningRates
from .named_means import NamedMeans, Totals, merge
from .rank_reports import gather_reports, ranks_per_batch


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.is_floating_point()
    return isinstance(value, (float, np.floating))


def _mean_of(value: Any) -> Tensor | float:
    """A scalar of our own: the model may reuse its tensor, or keep a graph on it."""
    if not isinstance(value, Tensor):
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").mean().item()
    if type(value) is Tensor and value.ndim == 0 and devices.is_host(value.device):
        return value.item()  # several times cheaper than a tensor operation
    value = value.detach()
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    return value.mean(dtype=devices.wide_dtype(value.device))


class LossMonitor(KitCallback):
    """Log means of what ``training_step`` and ``validation_step`` return. Non-finite values are left out.

    ============================= ===============================================================
    ``loss/mean``, ``loss/max``   mean and largest finite loss of a batch, over the window and ranks
    ``loss/nonfinite``            batches so far with a non-finite loss, over all ranks
    ``loss/<output>/...``         ``mean`` and ``nonfinite`` of another entry of a returned dict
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
        count_samples: A function that gives a batch's size. The length of its first tensor by default.
        prefix: Put before every key. Without one, a second monitor takes ``every<window>``.
        window_multiple: Makes the window this many times ``log_every_n_steps``.
        log_every_n_steps: The Trainer's by default.
    """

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
        self._lead, self._main, self._replicas = "", True, 1
        self.reset()

    def reset(self) -> None:
        self._kinds = None if self.group_by is None else Kinds(self.group_by)
        self._own, self._own_samples = NamedMeans(), 0  # what the other ranks have not heard yet
        self._window: dict[str, Totals] = {}
        self._nonfinite: dict[str, float] = {}
        self._samples = 0
        self._rates = LearningRates()
        self._validation = NamedMeans()
        self._awaited, self._has_batches = set(self.outputs or ["loss"]), False

    def identity(self) -> dict[str, Any]:
        if self.prefix:
            return {"prefix": self.prefix}
        multiple = {} if self.window_multiple == 1 else {"window_multiple": self.window_multiple}
        return {"log_every_n_steps": self.log_every_n_steps, **multiple} if self.log_every_n_steps else multiple

    def log_interval(self, trainer: pl.Trainer) -> int:
        return super().log_interval(trainer) * self.window_multiple

    def kit_parts(self, trainer: pl.Trainer) -> list[Member]:
        is_deepspeed = isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy)
        return [] if self.group_by is None or is_deepspeed else [NormsByKind()]

    def attach(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        main = min(members_of(trainer, LossMonitor), key=lambda m: (bool(m.prefix), m.log_interval(trainer)))
        self._main = main is self
        prefix = self.prefix or ("" if self._main else f"every{self.log_interval(trainer)}")
        self._lead = prefix and f"{prefix}/"

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._replicas = trainer.world_size // ranks_per_batch(trainer)
        if self._kinds is not None and isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            warnings.warn("DeepSpeed keeps its gradients to itself: group_by splits the losses only.", stacklevel=2)

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if exception is None:
            self._warn_of_missing()

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._main:
            self._rates.note(trainer, optimizer, members_of(trainer, GradientCallback))

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._has_batches = True
        kind = None if self._kinds is None else self._kinds.of(batch)
        for name, value in outputs.items() if isinstance(outputs, Mapping) else ():
            wanted = name == "loss" or (_is_scalar(value) if self.outputs is None else name in self.outputs)
            if value is None or not wanted:
                continue
            self._awaited.discard("loss" if self.outputs is None else name)
            value = _mean_of(value)
            if name == "loss" and trainer.accumulate_grad_batches != 1:
                value = value * trainer.accumulate_grad_batches  # Lightning has divided it
            suffix = "" if name == "loss" else f"/{name}"
            self._own.add(f"loss{suffix}", value)
            if kind is not None:
                self._own.add(f"loss/kind/{kind}{suffix}", value)
        if self._kinds is not None:
            for key, norm, batches in self._kinds.norms(trainer, kind):
                self._own.add(key, norm, batches)
        if self._main:
            self._own_samples += sample_count(batch, self.count_samples) or 0
        if trainer.world_size > 1 and checkpoint_is_due(trainer):
            self._pool(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.world_size > 1:
            self._pool(trainer)

    def logs(self, key: str) -> bool:
        return key.startswith(f"{self._lead}loss/") and not key.startswith(f"{self._lead}loss/validation")

    def collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        self._pool(trainer, across_ranks)
        window, self._window = self._window, {}
        row: dict[str, Tensor | float] = {}
        for name, totals in sorted(window.items()):
            if name.startswith("grad/"):
                row[name] = totals.mean
            else:
                row[f"{name}/mean"] = totals.mean
                self._nonfinite[name] = self._nonfinite.get(name, 0) + totals.nonfinite
        row.update({f"{name}/nonfinite": count for name, count in self._nonfinite.items()})
        row["loss/max"] = window.get("loss", Totals()).maximum
        row["data/samples_seen"] = self._samples or math.nan
        row.update(self._rates.pop())
        if compat.logger_step(trainer) >= 100:
            self._warn_of_missing()
        return {self._lead + key: value for key, value in row.items()}

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._validation = NamedMeans()

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._main or trainer.sanity_checking:
            return
        named = isinstance(outputs, Mapping)
        loss = outputs.get("loss", outputs.get("val_loss")) if named else outputs
        if loss is not None and (named or _is_scalar(loss)):  # a bare array is more likely a prediction
            size = sample_count(batch, self.count_samples)
            if size is None:
                warnings.warn("LossMonitor weighs batches of unknown size alike. Pass count_samples.", stacklevel=2)
            self._validation.add(f"loader{dataloader_idx}", _mean_of(loss), 1 if size is None else size)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if self._prepared and trainer.world_size > 1:
            self._pool(trainer)
        loaders = merge(gather_reports(trainer, self._validation.pop())) if self._main else {}
        if not loaders:
            return
        key = f"{self._lead}loss/validation"
        overall = merge({key: totals} for totals in loaders.values())[key]
        row = {key: overall.mean, f"{key}_nonfinite": overall.nonfinite / ranks_per_batch(trainer)}
        if len(trainer.num_val_batches) > 1:  # type: ignore[arg-type]
            row.update({f"{key}/{name}": totals.mean for name, totals in loaders.items()})
        for name, value in row.items():
            if math.isnan(value):  # or EarlyStopping and ModelCheckpoint would judge by the previous one
                trainer.callback_metrics[name] = torch.tensor(value, device="cpu")
        self.publish(trainer, row, compat.logger_step(trainer))

    def save_state(self) -> dict[str, Any]:
        return {
            "main": self._main,
            "window": {name: list(totals) for name, totals in merge([self._window, self._own.read()]).items()},
            "nonfinite": dict(self._nonfinite),
            "samples": self._samples + self._own_samples * self._replicas,
            "rates": self._rates.read(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.reset()
        self._window = {name: Totals(*totals) for name, totals in state["window"].items()}
        self._nonfinite, self._samples = dict(state["nonfinite"]), state["samples"]
        self._rates = LearningRates(state["rates"])

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The window is part of the state's key, and the counts must survive a resume with another one.
        for state in states_under_other_keys(self, checkpoint):
            if self._main and state.get("main"):
                self.load_state_dict(state)

    def _pool(self, trainer: pl.Trainer, across_ranks: bool = True) -> None:
        """Share this rank's part of the window.

        Also done where a checkpoint may follow, as that holds rank 0's state only. A collective inside the
        saving itself would hang one that a signal or an exception started.
        """
        reports = gather_reports(trainer, (self._own.pop(), self._own_samples), across_ranks)
        copies = ranks_per_batch(trainer) if len(reports) > 1 else 1
        shared = merge(totals for totals, _ in reports)
        once = {
            name: Totals(t.total / copies, t.weight / copies, t.nonfinite / copies, t.largest)
            for name, t in shared.items()
        }
        self._window = merge([self._window, once])
        self._samples += sum(samples for _, samples in reports) * self._replicas // len(reports)
        self._own_samples = 0

    def _warn_of_missing(self) -> None:
        if self._awaited and self._main and self._has_batches:
            warnings.warn(
                f"LossMonitor has not seen {', '.join(sorted(self._awaited))} yet. It reads what training_step "
                "returns, in manual optimization too: return the loss, or a dict of scalars.",
                stacklevel=2,
            )
        self._awaited = set()
