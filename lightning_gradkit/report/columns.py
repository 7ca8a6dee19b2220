"""Picks families of keys out of the metrics table."""

import re

import numpy as np
import pandas as pd

GRAD = r"grad/(?:opt\d+/)?"
LAYERS = GRAD + "layer/.+"
RATES = r"lr/(?:opt\d+/)?group\d+"
RATE_SCALE = "rollback/lr_scale"
LOSS_SCALE = "precision/loss_scale"
LOSS_WEIGHTS = r"balance/(?:.+/)?weight/.+"


def matching(metrics: pd.DataFrame, pattern: str) -> list[str]:
    return [key for key in metrics.columns if re.fullmatch(pattern, key, re.DOTALL)]


def finite(metrics: pd.DataFrame, key: str) -> pd.Series:
    """A key's finite values by step. Empty if it was not recorded."""
    values = metrics[key].astype(float) if key in metrics else pd.Series(dtype=float)
    return values[np.isfinite(values)]


def layer_name(key: str) -> str:
    """``grad/opt1/layer/head`` as ``head (opt1)``."""
    prefix, _, name = key.partition("layer/")
    optimizer = prefix.removeprefix("grad/").rstrip("/")
    return f"{name} ({optimizer})" if optimizer else name
