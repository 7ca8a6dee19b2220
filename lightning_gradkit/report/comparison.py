"""Sets runs side by side: which is best, what sets it apart, and their table."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from . import keys
from .keys import GRAD, RATES, RETURNED, RETURNED_VALIDATION, finite, matching
from .run import Run

_FIXED_COLUMNS = ("name", "status", "step", "diverged", "findings", "path")
_RATE_NAME = re.compile(r"(?:.*[._])?(?:lr|learning_?rate)", re.IGNORECASE)
_RATE = "learning rate"
_OF_SOME_OPTIMIZERS = ("weight_decay", "momentum", "betas")
_LABEL_LENGTH = 60
_ABSENT = object()


class Best(NamedTuple):
    value: float
    step: int


class Comparison:
    """What the table, the figure and the page of a sweep share.

    Attributes:
        shared: The hyperparameters and other settings that all runs have alike.
        settings: For each run, those that differ, in the order of ``setting_names``, which has the rate first.
        metric: The key that ranks the runs, or None.
        mode: Whether its "min" or its "max" is best.
        metrics: That key, the other validated ones, the user's remaining ones, and the kit's losses.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        all_settings = _all_settings(runs)
        self.shared = _shared(all_settings)
        names = dict.fromkeys(name for each in all_settings for name in each if name not in self.shared)
        self.setting_names = sorted(names, key=lambda name: name != _RATE and not _RATE_NAME.fullmatch(name))
        self.settings = {
            run: {name: each[name] for name in self.setting_names if name in each}
            for run, each in zip(runs, all_settings, strict=True)
        }
        self.metric, self.mode = _ranking_metric(runs)
        self._stages = {key: stage for run in runs for key, stage in run.logged.items()}
        own = sorted(self._stages, key=lambda key: self._stages[key] == keys.TRAIN)
        kit = [key for run in runs for key in matching(run.metrics, f"loss/mean|{RETURNED_VALIDATION}|{RETURNED}")]
        self.metrics: list[str] = list(dict.fromkeys(filter(None, [self.metric, *own, *kit])))

    def best(self, run: Run, key: str) -> Best | None:
        values = finite(run.metrics, key).loc[run.inherited_steps :]
        mode = self.mode if key == self.metric else keys.best_is(run, key)
        if values.empty or mode is None:
            return None
        step = values.idxmin() if mode == "min" else values.idxmax()
        return Best(values[step], step)

    def is_contender(self, run: Run) -> bool:
        """A run that diverged, or whose metric ended as NaN or inf, does not compete with its last good value."""
        key = self.metric
        return bool(key and not run.diverged and math.isfinite(run.last_value(key)) and self.best(run, key))

    @cached_property
    def ranking(self) -> list[Run]:
        """The best run first."""

        def merit(run: Run) -> tuple[bool, float]:
            best = self.metric and self.best(run, self.metric)
            value = (best.value if self.mode == "min" else -best.value) if best else math.inf
            return not self.is_contender(run), value

        return sorted(self.runs, key=merit)

    @cached_property
    def distinct_metrics(self) -> list[str]:
        """Without those that repeat another."""
        own = {key for run in self.runs for key in keys.worth_drawing(run.logged) + keys.validation_losses(run)}
        repeats = {RETURNED_VALIDATION, *self._stages} - own - {self.metric}
        return [key for key in self.metrics if key not in repeats]

    def table(self) -> pd.DataFrame:
        runs = self.runs
        columns: dict[str, Any] = {
            "name": _column([run.name for run in runs]),
            "status": [run.status for run in runs],
            "step": pd.array([run.metrics.index[-1] if len(run.metrics) else None for run in runs], dtype="Int64"),
            "diverged": [run.diverged for run in runs],
        }
        for name in self.setting_names:
            columns[setting_column(name)] = _column([self.settings[run].get(name) for run in runs])
        for key in self.metrics:
            taken = key in columns or key in _FIXED_COLUMNS
            columns[f"{key} (last)" if taken else key] = [run.last_value(key) for run in runs]
            if key == self.metric or any(run.logged.get(key) == keys.VALIDATION for run in runs):
                bests = [self.best(run, key) for run in runs]
                if any(bests):
                    columns[f"{key} (best)"] = [best.value if best else math.nan for best in bests]
                    columns[f"{key} (best step)"] = pd.array([best and best.step for best in bests], dtype="Int64")
        columns["findings"] = [checks_of(run) for run in runs]
        columns["path"] = _column([run.path for run in runs])
        return pd.DataFrame(columns)

    def default_keys(self) -> list[str]:
        """The ranking metric and the other validated ones, the loss beside the norm, the rate, and the rest."""
        first = [key for key in self.distinct_metrics if key == self.metric or self._stages.get(key) == keys.VALIDATION]
        kit = [key for run in self.runs for key in matching(run.metrics, "loss/mean")]
        kit += [key for run in self.runs for key in matching(run.metrics, GRAD + "norm")]
        kit += [key for run in self.runs for key in matching(run.metrics, RATES)[:1]]
        return list(dict.fromkeys(first + kit + self.distinct_metrics))

    def label(self, run: Run, name: str) -> str:
        """A run's short ``name``, and as many of its settings as fit, unless it is named after one."""
        words = re.findall(r"\d*\.?\d+(?:e-?\d+)?|[^\W\d_]+", re.sub(r"version_\d+", "", name))
        given = [float(word) if word[-1].isdecimal() else word for word in words]
        if any(value in given for value in self.settings[run].values()):
            return name
        for setting, value in self.settings[run].items():
            if len(longer := f"{name}, {setting}={value}") <= _LABEL_LENGTH:
                name = longer
        return name


def flattened(hparams: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted names."""
    flat = {}
    for name, value in hparams.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def setting_column(name: str) -> str:
    return f"hparams.{name}" if name in _FIXED_COLUMNS else name


def checks_of(run: Run) -> str:
    return ", ".join(dict.fromkeys(finding.check for finding in run.diagnosis))


def _all_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's hyperparameters, and its recorded settings unless a hyperparameter that differs tells them."""
    hparams = [flattened(run.hparams) for run in runs]
    differing = {name for each in hparams for name in each} - _shared(hparams).keys()
    told = {_RATE if _RATE_NAME.fullmatch(name) else name.rpartition(".")[2] for name in differing}
    recorded = [_recorded_settings(run) for run in runs]
    for name in _OF_SOME_OPTIMIZERS:  # that SGD has a momentum and Adam has none says no more than their names
        given = [repr(each[name]) for each in recorded if name in each]
        if len(set(given)) == 1 and len(given) < len(runs):
            told.add(name)
    for each, settings in zip(hparams, recorded, strict=True):
        each.update({name: value for name, value in settings.items() if name not in told and name not in each})
    return hparams


def _shared(hparams: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    def is_everywhere(name: str, value: Any) -> bool:
        others = (each.get(name, _ABSENT) for each in hparams)
        return all(other == value or repr(other) == repr(value) for other in others)  # NaN equals nothing

    return {name: value for name, value in hparams[0].items() if is_everywhere(name, value)}


def _recorded_settings(run: Run) -> dict[str, Any]:
    """For a module without ``save_hyperparameters``. Older records tell only the rate, by its peak."""
    peak = max((finite(run.metrics, key).max() for key in matching(run.metrics, f"lr/max|{RATES}")), default=None)
    settings = {_RATE: run.rate or (peak and float(f"{peak:.6g}"))}
    groups = [group for optimizer in run.optimizers for group in optimizer.get("groups") or ()]
    if any(group.get("lr") != groups[0].get("lr") for group in groups):
        settings["rates by group"] = [group.get("lr") for group in groups]
    if groups:
        settings["optimizer"] = run.optimizers[0].get("class")
        settings |= {name: groups[0].get(name) for name in _OF_SOME_OPTIMIZERS}
    settings |= {name: run.job.get(name) for name in ("precision", "accumulate_grad_batches")}
    return {name: value for name, value in settings.items() if value is not None}


def _ranking_metric(runs: Iterable[Run]) -> tuple[str | None, str]:
    """What the runs monitored; or else a validation loss, another validated metric, or the training loss."""
    votes: list[Counter[tuple[str, str]]] = [Counter() for _ in range(4)]
    for run in runs:
        monitored = [key for key in [*run.logged, "loss/mean", RETURNED_VALIDATION] if key == keys.monitored(run)[0]]
        validated = [key for key in keys.worth_drawing(run.logged) if run.logged[key] == keys.VALIDATION]
        choices = (monitored, keys.validation_losses(run), validated, [keys.training_loss_key(run)])
        for counter, names in zip(votes, choices, strict=True):
            counter.update((key, mode) for key in names if key in run.metrics and (mode := keys.best_is(run, key)))
    return next((counter.most_common(1)[0][0] for counter in votes if counter), (None, "min"))


def _column(values: list[Any]) -> pd.Series:
    """pandas would make floats of whole numbers beside a None, and so round a long seed."""
    has_text = any(isinstance(value, str) for value in values)  # its own strings refuse a path that is no UTF-8
    has_gaps = any(value is None for value in values) and not any(isinstance(value, float) for value in values)
    return pd.Series(values, dtype=object if has_gaps or has_text else None)
