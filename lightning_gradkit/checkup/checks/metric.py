"""A torchmetric whose result is not that of the data that it is logged for."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torchmetrics

from ...engine.patches import wrap
from .. import compat
from ..check import Check

_ACCUMULATES = re.compile("Max|Min|Sum|Running|Frechet|KernelInception|MemorizationInformed")  # on purpose
_IS_NO_MEAN = re.compile("F1|FBeta|AUROC|Precision|Recall|Specificity|R2|CorrCoef|Kappa|Jaccard|Calibration")
_VALIDATIONS_WATCHED = 4
_RESET = "Call reset() after compute(), or log the metric itself, which Lightning then resets."


def _is_mean_over_samples(metric: torchmetrics.Metric) -> bool:
    average = getattr(metric, "average", None)
    if getattr(metric, "multidim_average", "") == "samplewise" or average in ("micro", "samples"):
        return True
    return not (_IS_NO_MEAN.search(type(metric).__name__) or (average == "macro" and hasattr(metric, "num_classes")))


class Metric(Check):
    """Leftover updates do harm only if the metric is then computed, so that is watched for."""

    name = "metric"

    def begin_fit(self) -> None:
        run = self.run
        metrics = {name: each for name, each in run.modules.items() if isinstance(each, torchmetrics.Metric)}
        self._metrics = {name: each for name, each in metrics.items() if not _ACCUMULATES.search(type(each).__name__)}
        self.applies = bool(self._metrics)
        self.doubt = "no validation and no second epoch ran"
        self._at_epoch_start: dict[str, int] = {}  # how many updates each metric held
        self._epoch_began = 0  # at this step
        self._at_validation_start: dict[str, int] = {}
        self._at_validation_end: dict[str, int] = {}
        self._loaders: dict[str, int] = {}  # for which each metric was logged
        self._validations = 0
        self._compute_patches = run.undo.enter_context(ExitStack())
        self._log_patch = run.undo.enter_context(ExitStack())

    def _counts(self) -> dict[str, int]:
        """A wrapper's or a sum's own ``reset`` may leave its count. The metrics inside it are watched anyway."""
        is_counted = {name: type(each).reset is torchmetrics.Metric.reset for name, each in self._metrics.items()}
        return {name: each.update_count if is_counted[name] else 0 for name, each in self._metrics.items()}

    def _may_patch(self) -> bool:
        """A compiled step would be compiled again."""
        return self.applies and self.run.compilation.has_run and not self.run.compilation.has_hidden_code

    def begin_epoch(self) -> None:
        self._compute_patches.close()
        self._at_epoch_start = self._counts()
        self._epoch_began = self.run.steps
        self.doubt = None if self.run.steps else self.doubt
        self.is_done = not self.applies or self._validations >= _VALIDATIONS_WATCHED

    def end_epoch(self) -> None:
        """Only a metric that was never reset holds an update for each step on top of the old ones."""
        further = self.run.steps - self._epoch_began - 1
        self._watch({name: held + further for name, held in self._at_epoch_start.items() if held}, "epoch")

    def before_validation_batch(self, batch: Any, batch_idx: int, loader_index: int) -> None:
        self._log_patch.close()
        if batch_idx == loader_index == 0:
            self._compute_patches.close()
            self._validations += 1
            self._at_validation_start = self._counts()
            self._watch(self._at_validation_start, "validation")
        elif (batch_idx, loader_index) == (1, 0):
            for name, held in self._at_validation_start.items():
                if self._metrics[name].update_count <= held:  # the first step has reset it
                    self._at_validation_start[name] = 0
        if batch_idx < 2 and self._may_patch():
            wrap(self._log_patch, self.run.module, "log", partial(self._log, batch_idx, loader_index))

    def end_validation(self) -> None:
        self._log_patch.close()
        self._at_validation_end = self._counts()
        for name, held in self._at_validation_start.items():
            if self._at_validation_end[name] <= held:  # it has no part in validation, and training may go on with it
                self._at_validation_start[name] = 0
        self.doubt = None

    def _watch(self, leftovers: dict[str, int], stage: str) -> None:
        for name in [name for name, held in leftovers.items() if held and self._may_patch()]:
            texts = f"{name} still holds the last {stage}'s updates", _RESET
            if stage == "validation" and leftovers[name] != self._at_validation_end.get(name):
                texts = f"{name} mixes training with validation", "Give each stage a metric of its own."
            wrap(self._compute_patches, self._metrics[name], "compute", partial(self._compute, name, leftovers, texts))

    def _compute(self, name: str, leftovers: dict[str, int], texts: tuple[str, str], compute: Callable[[], Any]) -> Any:
        if self._metrics[name].update_count > leftovers[name] > 0:
            self.find([name], *texts)
            leftovers[name] = 0
        return compute()

    def _log(self, batch_idx: int, loader_index: int, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        value = args[1] if len(args) > 1 else kwargs.get("value")
        for name, metric in self._metrics.items():
            is_by_loader = value is metric and kwargs.get("add_dataloader_idx", True)
            if is_by_loader and self._loaders.setdefault(name, loader_index) != loader_index:
                self.find([name], "{names} mixes the validation loaders", "Give each loader a metric of its own.")
            is_averaged = batch_idx and value is compat.latest_value(metric) and kwargs.get("on_epoch") is not False
            if is_averaged and not _is_mean_over_samples(metric):
                cure = "Log the metric itself, and not the value that it returns."
                details = f"The mean of the batches' {type(metric).__name__} is not that of the whole data."
                self.find([name], "{names} is averaged by batch", cure, details)
        log(*args, **kwargs)
