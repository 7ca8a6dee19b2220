"""The mean loss of a validation, over the ranks that take part in it."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..core.devices import read_by_key, read_scalars
from ..core.window import NamedMeans, merge
from ..engine import compat
from ..engine.coordinator import meetings_of
from ..engine.framework import pl
from ..engine.meetings import Stage, watchers_of
from ..engine.rows import ranks_per_batch
from .compat import logged_so_far
from .training_loss import Loss, is_scalar, mean_of

_LOSS_WORDS = {"nll", "mse", "mae", "rmse", "ce", "bce", "error", "err", "elbo", "cost"}
_SCORE_WORD = re.compile(
    r"(acc|accuracy|top|f|auc|auroc|auprc|m?ap|m?iou|dice|precision|recall|psnr|ssim|bleu|rouge|r|score|reward)\d*"
)
_FILLER_WORDS = {"val", "valid", "validation", "eval", "dev", "total", "mean", "avg", "step", "epoch"}
_FULL_PRECISIONS = ("32-true", "64-true")
_FULL_TOLERANCE = 1e-5
_HALF_TOLERANCE = 2e-2
_BATCHES_TO_LOOK_AT = 8
_FEWEST_SAMPLES = 8  # with fewer, a round loss is too easily taken for a share
_SHARE_TOLERANCE = 1e-7  # fp32's rounding of a number below 1


class ValidationLoss:
    """Sums up what ``validation_step`` returns, loader by loader.

    Attributes:
        is_score: Whether a bare number from ``validation_step`` is a score, such as an accuracy, and so no loss.
            None until it can be told. Then it holds for the run.
    """

    def __init__(self) -> None:
        self.is_score: bool | None = None
        self.start()

    def start(self) -> None:
        self._loaders = NamedMeans()
        self._had_batches = False
        self._bare: list[tuple[Loss, int]] = []  # the first bare numbers, each with its batch's size
        self._logged: dict[str, Tensor] = {}  # what the first of those batches gave to ``self.log``

    def add(self, trainer: pl.Trainer, outputs: Any, size: int, loader_index: int) -> bool:
        """Returns whether the outputs held a loss."""
        self._had_batches = True
        if isinstance(outputs, Mapping):
            loss = mean_of(next((outputs[key] for key in ("loss", "val_loss") if key in outputs), None))
        else:
            loss = mean_of(outputs) if is_scalar(outputs) else None  # a bare array is more likely a prediction
        if loss is None or size <= 0:
            return False
        if not isinstance(outputs, Mapping) and self.is_score is None and len(self._bare) < _BATCHES_TO_LOOK_AT:
            if not self._bare:  # later, Lightning holds only the means
                self._logged = logged_so_far(trainer, "validation_step")
            self._bare.append((loss, size))
        self._loaders.add(f"loader{loader_index}", loss, size)
        return True

    def finish(self, trainer: pl.Trainer, key: str) -> dict[str, float]:
        """The row, which is the same on all ranks that validate after this batch.

        It is empty for a score that nothing watches under ``key``, and if the module logs that key itself.
        """
        if self._bare:
            self.is_score = _is_score(self._bare, self._logged, trainer.precision)
        is_watched = any(str(getattr(each, "monitor", "")).startswith(key) for each in watchers_of(trainer))
        withhold = (self.is_score and not is_watched) or key in compat.names_logged_by_module(trainer)
        counts = trainer.num_val_batches
        has_several = isinstance(counts, list) and len(counts) > 1
        reports = self._share(trainer, (self._loaders.read(), withhold, has_several))
        self.start()
        loaders = merge(totals for totals, _, _ in reports)
        if not loaders or any(withhold for _, withhold, _ in reports):
            return {}
        overall = merge({key: totals} for totals in loaders.values())[key]
        row = {key: overall.mean, f"{key}_nonfinite": overall.nonfinite / ranks_per_batch(trainer)}
        if any(has_several for _, _, has_several in reports):
            row.update({f"{key}/{name}": totals.mean for name, totals in loaders.items()})
        for name, value in row.items():
            if math.isnan(value):  # or EarlyStopping and ModelCheckpoint would judge by the previous one
                compat.callback_metrics(trainer)[name] = torch.tensor(value, device="cpu")
        return row

    def _share(self, trainer: pl.Trainer, report: Any) -> list[Any]:
        meetings = meetings_of(trainer)
        if meetings is None:
            return [report]
        model = trainer.model
        if not self._had_batches and isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
            # The other ranks are waiting for DDP's broadcast of buffers, which this one joins in its next step.
            meetings.stay_away(Stage.VALIDATION_END)
            return []
        return meetings.meet(Stage.VALIDATION_END, report)


def _is_score(bare: list[tuple[Loss, int]], logged: Mapping[str, Tensor], precision: str) -> bool | None:
    """By the name under which the first number was logged, or else by the numbers themselves. None if neither tells."""
    values = read_scalars([value for value, _ in bare])
    tolerance = _FULL_TOLERANCE if precision in _FULL_PRECISIONS else _HALF_TOLERANCE
    verdict = _by_names(values[0], read_by_key(logged), tolerance)
    return True if verdict is None and _are_shares(values, [size for _, size in bare]) else verdict


def _by_names(returned: float, logged: Mapping[str, float], tolerance: float) -> bool | None:
    if not math.isfinite(returned):
        return None
    words = {name: set(re.findall(r"[a-z]+\d*", name.lower())) - _FILLER_WORDS for name in logged}
    equal = [name for name, value in logged.items() if math.isclose(value, returned, rel_tol=tolerance)]
    if any("loss" in name.lower() or words[name] & _LOSS_WORDS for name in equal):
        return False
    if any(_SCORE_WORD.fullmatch(word) for name in equal for word in words[name]):
        return True
    # The loss itself was logged, and is another number. Parts of it, as in val_kl_loss, tell nothing.
    return True if {"loss"} in words.values() else None


def _are_shares(values: list[float], sizes: list[int]) -> bool:
    """Whether each is so many samples out of its batch, which a loss hardly ever is."""
    pairs = list(zip(values, sizes, strict=True))
    whole = all(0 <= value <= 1 and abs(value - round(value * size) / size) < _SHARE_TOLERANCE for value, size in pairs)
    return whole and any(size >= _FEWEST_SAMPLES and 0 < round(value * size) < size for value, size in pairs)
