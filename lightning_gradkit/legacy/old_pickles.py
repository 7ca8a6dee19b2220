"""Reads the callbacks that release 0.1.0 pickled, attribute by attribute, as settings and version 1 state.

It describes that release alone, and so does not change with the callbacks: their ``load_state_dict`` migrates.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.framework import pl

Fields = dict[str, Any]

_BASE = "_console _has_run _prepared _unreported "
_GRADIENTS = _BASE + "shared "
_GUARD = _GRADIENTS + "_evidence _flagged _in_a_row "
_CLOCK = _BASE + "_undo _since _carried _wait _backlog _asked _depth _begun _in_batch _spoiled "
# Whatever else an object holds is a setting, or belongs to a user's subclass.
_INTERNALS = {
    "AGC": _GRADIENTS + "_units",
    "AdaGC": _GRADIENTS + "_states",
    "AutoClip": _GRADIENTS + "_states",
    "DataWaitMonitor": _CLOCK + "_batches _total _longest _timed_wait _timed_seconds",
    "DelayedCompile": _BASE + "_undo _waiting _compiled _steps",
    "DeviceMonitor": _BASE + "_undo _sensors _workers _workers_memory _workers_due",
    "ExactResume": _BASE + "_fit _final _loaded",
    "GradClip": _GRADIENTS,
    "GradMonitor": _GRADIENTS + "_windows _keys _layers _logged_now _updates _last_steps",
    "Heartbeat": _BASE + "_pulse",
    "HoldSchedulers": _GRADIENTS + "_undo _skipped _muted",
    "LRSchedule": _GRADIENTS + "schedule _undo _taken _in_step _updates _peaks _sized _sized_for _counted",
    "LossMonitor": _BASE + "_lead _main _replicas _undo _kinds _own _own_samples _window _nonfinite _samples _rates "
    "_validation _awaited _has_batches",
    "ManualGC": _BASE + "_suspension _steps _validation_batches",
    "NonFiniteGuard": _GUARD,
    "Rollback": _GUARD + "_detectors loss_limits _streaks _trial _waited _snapshots _between_fits _set_aside _brakes "
    "_count _retries _healthy_since _scales",
    "RunRecorder": _BASE + "_state _own_state _early_lines _writer _uploader _stepped _table_time",
    "SpeedMonitor": _CLOCK + "_step _window _steps _warmup_left",
    "SpikeGuard": _GUARD + "_detectors _was_spike",
    "StepCheckpoint": "_updates _saved _global_step _files _history",
    "StepProgressBar": "_feed _loss _placed",
    "ValueClip": _GRADIENTS,
    "WandbReporter": _BASE + "_logger _lock _seen_keys _incidents _counts _alert_times _table_time _sent_tables",
    "ZClip": _GRADIENTS + "_states",
}


class Shell:
    """Takes the place of a helper object: it keeps the attributes, and does nothing."""

    tuple_values: tuple[Any, ...]
    is_filled: bool
    when_filled: list[Callable[[], None]]

    def __new__(cls, *values: Any) -> "Shell":
        shell = super().__new__(cls)
        vars(shell).update(tuple_values=values, is_filled=False, when_filled=[])
        return shell

    def __setstate__(self, state: Fields) -> None:
        vars(self).update(state, is_filled=True)
        while self.when_filled:
            self.when_filled.pop()()


class _Helper(Shell):
    def __getattr__(self, name: str) -> Any:
        """A hook or patch of a running fit names one of its methods."""
        if name.startswith("__"):
            raise AttributeError(name)
        return _do_nothing


class RetiredCallback(Shell, pl.Callback):
    """Takes the place of a helper that the release put into ``trainer.callbacks``."""

    def __setstate__(self, state: Fields) -> None:
        super().__setstate__({"skipped": state.get("skipped")})  # which the progress bar's helper counted

    def __reduce__(self) -> tuple[Any, ...]:
        return pl.Callback, ()


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def stand_in(name: str) -> Any:
    """What a name in one of the old modules stands for now."""
    special = {"_BarFeed": RetiredCallback, "_NormsByKind": RetiredCallback, "_eager": lambda function: function}
    return special.get(name, _Helper)


def helpers_in(state: Any) -> list[Shell]:
    """Every callback of the release had at least one."""
    values = state.values() if isinstance(state, dict) else ()
    return [value for value in values if isinstance(value, Shell)]


def read(callback: Any, name: str, old: Fields, rebuild: Callable[[Fields, Fields, bool], None]) -> None:
    """Call ``rebuild`` with the attributes and the state in ``old``, and with whether the callback has run.

    If pickle has reached the callback from inside one of its helpers, that is still empty, and the call waits for it.
    """
    if empty := [helper for helper in helpers_in(old) if not helper.is_filled]:
        empty[0].when_filled.append(partial(read, callback, name, old, rebuild))
    elif name not in _INTERNALS:  # it was itself a helper
        callback.__class__ = RetiredCallback
    else:
        state = _STATES[name](old) if name in _STATES else {}
        if "shared" in _INTERNALS[name].split() and name not in ("HoldSchedulers", "LRSchedule"):
            state["gradient_tallies"] = {index: _tally(tally) for index, tally in old["shared"].tallies.items()}
        rebuild(_attributes(name, old), {"version": 1, **state} if state else {}, old.get("_has_run", True))


def _attributes(name: str, old: Fields) -> Fields:
    """With each argument of the constructor under its own name."""
    internals = {*_INTERNALS[name].split(), "state_key"}
    attributes = {key: value for key, value in old.items() if key not in internals}
    if name in ("NonFiniteGuard", "SpikeGuard"):
        evidence = old["_evidence"]
        attributes["save_batches"] = evidence.saves and (evidence.dirpath or True)
        attributes["locate"] = evidence.locate
    elif name == "LRSchedule":
        schedule = vars(old["schedule"])
        shape = ("warmup_steps", "total_steps", "floor", "cycle_steps", "t_mult", "decay_share")
        attributes.update({key: schedule[key] for key in shape}, name=schedule["curve"])
    return attributes


def _window(window: Any, more: Sequence[Tensor] = ()) -> Fields:
    """Rows of sums, counts and maxima over the finite entries."""
    totals = vars(window)["_totals"]
    for value in [*vars(window)["_waiting"], *more]:
        value = value.detach().cpu().double()
        finite = value.isfinite()
        row = torch.stack([value.where(finite, 0), finite.double(), value.where(finite, -math.inf)])
        if totals is not None:
            earlier = totals.cpu().double()
            row = torch.cat([earlier[:2] + row[:2], earlier[2:].maximum(row[2:])])
        totals = row
    return {"totals": totals}


def _tally(tally: Any) -> Fields:
    recent = list(tally._recent)
    return {"window": _window(tally.window), "counts": tally.counts, "recent": recent, "prefix": tally.prefix}


def _adaptive_clipper(old: Fields) -> Fields:
    return {"states": old["_states"]}


def _grad_monitor(old: Fields) -> Fields:
    waiting = {
        index: [_layer_norms(layers, norms, old["norm_type"]) for norms in layers.waiting]
        for index, layers in old["_layers"].items()
    }
    windows = {index: _window(window, waiting.get(index, ())) for index, window in old["_windows"].items()}
    return {"keys": old["_keys"], "windows": windows}


def _layer_norms(layers: Any, norms: Any, p: float) -> Tensor:
    """NaN for a layer without gradients, and for all layers of a non-finite step."""
    values = norms.per_tensor[p].cpu().double()
    row = torch.full((len(layers.names),), math.nan, dtype=torch.float64)
    for place in range(len(row) if values.isfinite().all() else 0):
        own = (layers._index.cpu() == place) & (norms.present.cpu() > 0)
        if own.any():
            row[place] = torch.linalg.vector_norm(values[own], p)
    return row


def _lr_schedule(old: Fields) -> Fields:
    if not old["_counted"]:
        return {}
    counts = {"updates": dict(old["_updates"]), "peaks": old["_peaks"]}
    return {**counts, "total_steps": old["_sized"].total_steps, "for": old["_sized_for"]}


def _loss_monitor(old: Fields) -> Fields:
    parts = [(name, totals.tuple_values) for name, totals in old["_window"].items()]
    for (name, _), mean in old["_own"]._metrics.items():
        if mean._update_count:
            parts.append((name, [float(each) for each in (mean.total, mean.weight, mean.nonfinite, mean.largest)]))
    for (name, _), waiting in old["_own"]._waiting.items():
        for value, weight in waiting:
            value = float(value)
            parts.append((name, (value * weight, weight, 0, value) if math.isfinite(value) else (0, 0, 1, -math.inf)))
    window: dict[str, list[float]] = {}
    for name, (total, weight, nonfinite, largest) in parts:
        known = window.get(name, [0.0, 0.0, 0.0, -math.inf])
        window[name] = [known[0] + total, known[1] + weight, known[2] + nonfinite, max(known[3], largest)]
    return {
        "main": old["_main"],
        "window": window,
        "nonfinite": old["_nonfinite"],
        "samples": old["_samples"] + old["_own_samples"] * old["_replicas"],
        "rates": {key: float(rate) for key, rate in old["_rates"]._values.items()},
    }


def _guard(old: Fields) -> Fields:
    return {"in_a_row": old["_in_a_row"]}


def _spike_guard(old: Fields) -> Fields:
    detectors = {}
    for index, detector in old["_detectors"].items():
        detectors[index] = {"series": {name: [list(each.values)] for name, each in detector._series.items()}}
    return {**_guard(old), "detectors": detectors}


def _rollback(old: Fields) -> Fields:
    """The part of version 1 that ``recovery_state`` reads. A running fit's snapshot was not pickled."""
    state = _spike_guard(old) | {key: old[f"_{key}"] for key in ("count", "retries", "scales")}
    state["brakes"] = {index: {"highest": each._highest, "holds": each.holds} for index, each in old["_brakes"].items()}
    state["snapshots"] = old["_between_fits"] if old["_snapshots"] is None else None
    return state


def _step_checkpoint(old: Fields) -> Fields:
    points = list(old["_history"]._points.values())
    history = {
        "stride": old["_history"].stride,
        "step": [int(update) for update, _, _ in points],
        "loss": [total / count if count else math.nan for _, total, count in points],
        "count": [int(count) for _, _, count in points],
    }
    lightnings = ("monitor", "best_model_score", "best_model_path", "current_score", "dirpath", "best_k_models")
    state = {key: old[key] for key in (*lightnings, "kth_best_model_path", "kth_value", "last_model_path")}
    state.update(updates=old["_updates"], global_step=old["_global_step"], files=old["_files"], loss_history=history)
    return state


_STATES: dict[str, Callable[[Fields], Fields]] = {
    "AdaGC": _adaptive_clipper,
    "AutoClip": _adaptive_clipper,
    "GradMonitor": _grad_monitor,
    "HoldSchedulers": lambda old: {"skipped": old["_skipped"]},
    "LRSchedule": _lr_schedule,
    "LossMonitor": _loss_monitor,
    "NonFiniteGuard": _guard,
    "Rollback": _rollback,
    "RunRecorder": lambda old: dict(old["_state"]),
    "SpikeGuard": _spike_guard,
    "StepCheckpoint": _step_checkpoint,
    "StepProgressBar": lambda old: {"skipped": int(old["_feed"].skipped)},
    "WandbReporter": lambda old: {"incidents": list(old["_incidents"]), "counts": dict(old["_counts"])},
    "ZClip": _adaptive_clipper,
}
