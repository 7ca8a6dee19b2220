"""Tells whether the bare number that ``validation_step`` returns is a loss, or a score such as an accuracy."""

import math
import re
from collections.abc import Mapping

from torch import Tensor

from ..core.devices import read_scalars
from ..engine.framework import pl
from .compat import logged_so_far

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


class ScoreCheck:
    """Compares the number with what the step gave to ``self.log``, and with the shares that a batch allows.

    Attributes:
        is_score: None until it can be told. Then it holds for the run.
    """

    def __init__(self, is_score: bool | None = None) -> None:
        self.is_score = is_score
        self._logged: dict[str, Tensor] = {}
        self._returned: list[tuple[Tensor | float, int]] = []  # with the batch's size

    def forget_batches(self) -> None:
        self._logged = {}
        self._returned = []

    def note(self, trainer: pl.Trainer, value: Tensor | float, size: int) -> None:
        if self.is_score is not None or len(self._returned) >= _BATCHES_TO_LOOK_AT:
            return
        if not self._returned:  # later, Lightning holds only the means
            self._logged = logged_so_far(trainer, "validation_step")
        self._returned.append((value, size))

    def conclude(self, trainer: pl.Trainer) -> bool:
        """At the end of a validation: whether its numbers are known to be scores."""
        if self._returned:
            sizes = [size for _, size in self._returned]
            numbers = read_scalars([*(value for value, _ in self._returned), *self._logged.values()])
            returned = numbers[: len(sizes)]
            logged = dict(zip(self._logged, numbers[len(sizes) :], strict=True))
            tolerance = _FULL_TOLERANCE if trainer.precision in _FULL_PRECISIONS else _HALF_TOLERANCE
            self.is_score = _by_names(returned[0], logged, tolerance)
            if self.is_score is None and _are_shares(returned, sizes):
                self.is_score = True
        self.forget_batches()
        return bool(self.is_score)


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
