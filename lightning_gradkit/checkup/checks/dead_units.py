"""A layer most of whose units never fire."""

import math
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core.names import short_list
from ..activations import Activity, is_layer, main_output, measure
from ..check import Check, Find
from ..run import Run
from ..samples import is_plain
from ..tracer import Call

# The input below which a unit passes next to nothing, forwards or backwards.
_FLOORS = {"relu": 0.0, "relu6": 0.0, "gelu": -4.0, "silu": -8.0, "mish": -8.0}
_KEEP_PEAKS = ("dropout", "max_pool", "view", "reshape", "flatten", "contiguous", "transpose", "permute", "to", "float")
_LEAST_UNITS = 8
_LEAST_ROWS = 128
_LEAST_STEPS = 3
_FIRST_STEPS = 12
_LEAST_FAR_OFF = 16
_MOST = 0.6
_AT_FIRST = 0.7
_LATER = 0.9  # healthy training leaves many units idle


def rectifier_floor(call: Call) -> float | None:
    if call.name in ("clamp", "clamp_min", "hardtanh"):
        bound = call.argument(1, "min_val" if call.name == "hardtanh" else "min")
        return 0.0 if isinstance(bound, int | float) and bound == 0 else None
    return _FLOORS.get(call.name)


def _is_far_off(activity: Activity, floor: float) -> bool:
    """Whether most units lie further below the floor than any rises above 0, which chance does not bring about."""
    depth = floor - float(activity.peaks.amax().clamp_min(0))
    units = len(activity.peaks)
    return units >= _LEAST_FAR_OFF and int(activity.inactive(depth)) > _MOST * units


class DeadUnits(Check):
    name = "dead_units"
    needs_trace = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._outputs = WeakIdKeyDictionary()
        self._windows: dict[str, tuple[Activity, float, set[int]]] = {}  # with the floor and the steps seen

    def on_layer(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        name = self.run.parts.name_of(module)
        features = main_output(output)
        if not name or features is None or not is_layer(module):
            return
        activity = measure(module, features)
        self.run.activity.note_size(name, activity)
        if features.requires_grad and any(parameter.requires_grad for parameter in module.parameters()):
            self._outputs[features] = name, activity

    def on_call(self, call: Call) -> None:
        if not (is_plain(call.input) and call.input in self._outputs):
            return
        name, activity = self._outputs[call.input]
        floor = rectifier_floor(call)
        if floor is not None:
            earlier, _, steps = self._windows.get(name, (None, floor, set()))
            self._windows[name] = activity.merged(earlier), floor, steps | {self.run.steps}
        elif is_plain(call.result) and (call.name in _KEEP_PEAKS or call.name.startswith(("dropout", "max_pool"))):
            self._outputs[call.result] = name, activity
        elif call.result is call.input:  # changed in place, as by a residual connection
            del self._outputs[call.input]

    def end_trace(self) -> None:
        self._outputs.clear()

    def review(self, is_last: bool) -> None:
        dead = {}
        for name, (activity, floor, steps) in list(self._windows.items()):
            units = len(activity.peaks)
            if len(steps) < _LEAST_STEPS or activity.rows < max(_LEAST_ROWS, units // 2):
                continue
            del self._windows[name]
            share = int(activity.inactive(floor)) / units
            if units < _LEAST_UNITS:
                continue
            self.run.activity.note_dead(name, share)
            # With inputs that hardly vary, each unit of a fresh layer is off with a chance of one half.
            by_chance = min(0.99, 0.5 + 1.75 / math.sqrt(units))
            is_first = self.run.is_fresh and min(steps) < 2 and max(steps) < _FIRST_STEPS
            if share > max(by_chance, _AT_FIRST if is_first else _LATER) or (is_first and _is_far_off(activity, floor)):
                dead[name] = share
        self.find(
            list(dead),
            lambda names: (
                f"{max(dead[name] for name in names):.0%} of the units in {short_list(names)} never fire, "
                "so they pass on neither signal nor gradient. Lower the learning rate, check the biases and the "
                "inputs' scale, or use a leaky activation."
            ),
        )
