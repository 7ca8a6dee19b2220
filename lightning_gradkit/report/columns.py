"""Picks families of keys out of the metrics table."""

import re

import numpy as np
import pandas as pd

from . import names
from .data import RunData

GRAD = r"grad/(?:opt\d+/)?"
LAYERS = GRAD + "layer/.+"
RATES = r"lr/(?:opt\d+/)?group\d+"
RATE_SCALE = "rollback/lr_scale"
LOSS_SCALE = "precision/loss_scale"
LOSS_WEIGHTS = r"balance/(?:.+/)?weight/.+"
RETURNED = r"loss/(?!kind/).+/mean"  # the other entries of a dict that training_step returns
RETURNED_VALIDATION = "loss/validation"
_LEAST_FALL_OF_A_LOSS = 1 / 3  # before it rises, as a share of that rise
_WIDEST_LOSS_GAP = 3  # the factor between the first validation loss and the training loss until then


def matching(metrics: pd.DataFrame, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern, re.DOTALL).fullmatch, metrics.columns.tolist()))


def finite(metrics: pd.DataFrame, key: str) -> pd.Series:
    """A key's finite values by step. Empty if it was not recorded."""
    values = metrics[key].to_numpy(dtype=float) if key in metrics else np.empty(0)
    places = np.flatnonzero(np.isfinite(values))
    return pd.Series(values[places], metrics.index.to_numpy()[places], copy=False)


def layer_name(key: str) -> str:
    """``grad/opt1/layer/head`` as ``head (opt1)``."""
    prefix, _, name = key.partition("layer/")
    optimizer = re.search(r"/(opt\d+)/", prefix)
    return f"{name} ({optimizer[1]})" if optimizer else name


def of_optimizer(key: str) -> str:
    return f" of optimizer {match[1]}" if (match := re.match(r"\w+/opt(\d+)/", key)) else ""


def validation_losses(run: RunData) -> list[str]:
    """The user's own keys. Without one, what ``validation_step`` returned, unless that looks like a score."""
    logged = names.logged_validation_losses(run.logged)
    returned = finite(run.metrics, RETURNED_VALIDATION)
    if returned.empty or any(map(names.is_main_loss, logged)):
        return logged
    twins = [key for key, stage in run.logged.items() if stage == names.VALIDATION and _agree(run, key, returned)]
    if any(map(names.is_loss, twins)):
        return [next(filter(names.is_loss, twins))]
    if logged or twins or _rises_like_a_score(returned, training_loss(run)):
        return logged
    return [RETURNED_VALIDATION]


def training_loss(run: RunData) -> pd.Series:
    """The kit's mean, or else the user's own."""
    logged = [key for key, stage in run.logged.items() if stage == names.TRAIN and names.is_main_loss(key)]
    return max((finite(run.metrics, key) for key in ["loss/mean", *logged]), key=lambda values: len(values) > 0)


def _agree(run: RunData, key: str, returned: pd.Series) -> bool:
    logged = run.metrics[key].reindex(returned.index).to_numpy()
    return bool(np.allclose(logged, returned.to_numpy(), rtol=1e-2, atol=0))


def _rises_like_a_score(returned: pd.Series, training: pd.Series) -> bool:
    """A score hardly falls before it rises. It stays below 1, or begins far from the training loss, as a percentage."""
    values = returned.to_numpy()
    fall = values[0] - values.min()
    rise = values[-1] - values.min()
    if fall >= _LEAST_FALL_OF_A_LOSS * rise:
        return False
    if values.max() <= 1:
        return True
    early = np.abs(training.to_numpy()[: training.index.searchsorted(returned.index[0]) + 1])
    return len(early) > 0 and not early.min() / _WIDEST_LOSS_GAP <= abs(values[0]) <= early.max() * _WIDEST_LOSS_GAP
