"""A layer that runs over the batch, and one whose units never fire."""

import math
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler, default_collate

from ...engine.framework import pl
from ..check import Check
from ..inspection import ATTENTION, RECURRENT, arrays_of, is_layer, main_output, unit_peaks
from ..tracer import Call, Marks

_RECURRENT_ARGUMENTS = 9  # the last is batch_first, unless the sequences are packed
_REARRANGE = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "get"}
_KEEP_AXES = {"linear", "embedding", "layer_norm", "batch_norm", "dropout", "relu", "gelu", "silu", "tanh", "sigmoid"}
_KEEP_AXES |= {"add", "sub", "mul", "div", "to", "float", "contiguous", "clone", "one_hot", "conv1d"}
_MOST_STEPS = 0.6  # on a few, a sequence is as long as the batch by chance

# The input below which a unit passes next to nothing, forwards or backwards.
_FLOORS = {"relu": 0.0, "relu6": 0.0, "gelu": -4.0, "silu": -8.0, "mish": -8.0}
_KEEP_PEAKS = ("dropout", "max_pool", "view", "reshape", "flatten", "contiguous", "transpose", "permute", "float")
_LEAST_UNITS = 8
_LEAST_ROWS = 128
_LEAST_STEPS = 3
_FIRST_STEPS = 12
_AT_FIRST = 0.7
_LATER = 0.9  # healthy training leaves many units idle


def _size_from_labels(tensors: list[Tensor]) -> int:
    """Without a batch size, only a label for each sample tells the batch's axis from time. 0 if there is none."""
    sequences = max(tensors, key=Tensor.numel)
    vectors = [tensor for tensor in tensors if tensor.ndim == 1 and not bool((tensor[1:] > tensor[:-1]).all())]
    tables = [tensor for tensor in tensors if tensor.ndim == 2 and tensor.shape[1] not in sequences.shape[:2]]
    sizes = {len(labels) for labels in vectors + tables} & set(sequences.shape[:2])  # times and masks are left out
    return sizes.pop() if len(sizes) == 1 else 0


class BatchDimension(Check):
    """Sizes alone cannot tell, so the batch's axis is followed through the step until it is in doubt."""

    name = "batch_dimension"
    needs = "trace"

    def begin_fit(self) -> None:
        self._axes = Marks()
        self._traces = 0
        self._attends_within_samples = False

    def begin_trace(self, batch: Any) -> None:
        self._suspects: dict[str, tuple[str, str, bool]] = {}  # by name: line, cure, and whether it is attention
        self._traces += 1
        tensors = arrays_of(batch)
        if not tensors or (self.run.age > _FIRST_STEPS and not self.suspicions):
            return
        loader = self.run.trainer.train_dataloader
        self._size: int = (isinstance(loader, DataLoader) and loader.batch_size) or 0
        owners = [owner for owner in (self.run.module, getattr(self.run.trainer, "datamodule", None)) if owner]
        hooks = [(type(owner), f"on_{when}_batch_transfer") for owner in owners for when in ("before", "after")]
        is_unchanged = all(getattr(kind, hook) is getattr(pl.LightningModule, hook) for kind, hook in hooks)
        is_stacked = self._size > 0 and loader.collate_fn is default_collate and is_unchanged  # type: ignore[union-attr]
        self._size = len(tensors[0]) if is_stacked else self._size or _size_from_labels(tensors)
        for tensor in tensors if self._size > 1 else ():
            if (is_stacked and len(tensor) == self._size) or tensor.shape[:2].count(self._size) == 1:
                self._axes.mark(tensor, tensor.shape.index(self._size))

    def on_call(self, call: Call) -> None:
        source = next((each for each in call.operands if self._axes.of(each) is not None), None) if self._axes else None
        if source is None:
            return
        axis = self._axes.of(source)
        if source is call.input:
            self._judge(call, source, axis)
        result = call.result[0] if isinstance(call.result, tuple) and call.result else call.result
        if result is source:
            self._axes.mark(source, axis if source.shape[axis : axis + 1] == (self._size,) else None)
        elif type(result) is Tensor and result.layout == source.layout and not result.is_nested:
            self._axes.mark(result, self._follow(call.name, source, axis, result))

    def _follow(self, name: str, source: Tensor, axis: int, result: Tensor) -> int | None:
        if name in _REARRANGE or name in ("unsqueeze", "squeeze", "getitem"):  # a view keeps the size and the stride
            layout = list(zip(result.shape, result.stride(), strict=True))
            wanted = source.shape[axis], source.stride(axis)
            if result.data_ptr() == source.data_ptr() and layout.count(wanted) == 1:
                return layout.index(wanted)
        if name in _REARRANGE or result.shape[: axis + 1] != source.shape[: axis + 1]:
            return None
        is_certain = name in _KEEP_AXES and (result.ndim == source.ndim or name in ("embedding", "one_hot"))
        return axis if is_certain or result.shape[:-1].count(self._size) <= 1 else None

    def _judge(self, call: Call, sequence: Tensor, axis: int) -> None:
        is_attention = call.name in ATTENTION
        is_recurrent = call.name in RECURRENT and len(call.args) == _RECURRENT_ARGUMENTS and type(call.args[3]) is bool
        if not (is_attention or is_recurrent):
            return
        if axis != (ATTENTION[call.name] % sequence.ndim if is_attention else int(call.args[-1])):
            self._attends_within_samples |= is_attention
            return
        # One long sequence is how a set of samples, or a stream that the loader cuts in order, is meant to be read.
        sampler = getattr(self.run.trainer.train_dataloader, "sampler", None)
        is_in_order = not isinstance(sampler, RandomSampler | WeightedRandomSampler)
        if sequence.ndim < 3 or (sequence.numel() == self._size * sequence.shape[-1] and (is_attention or is_in_order)):
            self.run.mixes_on_purpose = True
            return
        site = call.site()
        cure = "Pass batch_first=True, or transpose its input."
        if call.name == "scaled_dot_product_attention":
            cure = "Put the sequence in the second last axis."
        elif getattr(site.module, "batch_first", False):
            cure = "It has batch_first=True, so remove the transpose in front of it."
        self._suspects[self.run.name_of(site.module) or site.line] = site.line, cure, is_attention

    def end_trace(self) -> None:
        for name, (line, cure, is_attention) in self._suspects.items():
            if is_attention and self._attends_within_samples:  # along both axes, as some tabular and protein models do
                self.run.mixes_on_purpose = True
                continue
            details = f"At {line} it takes the {self._size} samples for a sequence, so they mix and positions do not."
            self.find([name], "{names} runs over the batch", cure, details, times=max(2, _MOST_STEPS * self._traces))
        self._axes.clear()


class _Window(NamedTuple):
    """What a layer has handed to its rectifier over some steps."""

    peaks: Tensor
    rows: int
    floor: float = 0.0
    steps: frozenset[int] = frozenset()


class DeadUnits(Check):
    """A layer most of whose units never fire."""

    name = "dead_units"
    needs = "trace"
    least_steps = 4

    def begin_fit(self) -> None:
        self._outputs = Marks()
        self._windows: dict[str, _Window] = {}
        self._is_layer: dict[str, bool] = {}

    def on_layer(self, module: nn.Module, first_input: Any, output: Any) -> None:
        name = self.run.name_of(module) or ""
        if name not in self._is_layer:
            self._is_layer[name] = bool(name) and is_layer(module)
        if self._is_layer[name] and (features := main_output(output)) is not None:
            peaks = unit_peaks(module, features)
            self.run.peaks.setdefault(name, [peaks, peaks])[1] = peaks
            if features.requires_grad:
                self._outputs.mark(features, (name, _Window(peaks, features.numel() // len(peaks))))

    def on_call(self, call: Call) -> None:
        if not (note := self._outputs.of(call.input)):
            return
        name, window = note
        floor = _FLOORS.get(call.name)
        if call.name in ("clamp", "clamp_min", "hardtanh"):
            bound = call.argument(1, "min_val" if call.name == "hardtanh" else "min")
            floor = 0.0 if isinstance(bound, int | float) and bound == 0 else None
        if floor is not None and any(each.requires_grad for each in self.run.modules[name].parameters()):
            old = self._windows.get(name)
            old = old if old and old.peaks.shape == window.peaks.shape else _Window(window.peaks, 0)
            peaks = window.peaks.maximum(old.peaks)
            self._windows[name] = _Window(peaks, window.rows + old.rows, floor, old.steps | {self.run.steps})
            self.run.wants_more_traces |= _LEAST_STEPS * window.rows < _LEAST_ROWS
        elif isinstance(call.result, Tensor) and (call.name == "to" or call.name.startswith(_KEEP_PEAKS)):
            self._outputs.mark(call.result, note)
        elif call.result is call.input:  # changed in place, as by a residual connection
            self._outputs.mark(call.input, None)

    def end_trace(self) -> None:
        self._outputs.clear()

    def review(self, is_last: bool) -> None:
        dead = {}
        for name, (peaks, rows, floor, steps) in list(self._windows.items()):
            units = len(peaks)
            if len(steps) < _LEAST_STEPS or rows < max(_LEAST_ROWS, units // 2) or units < _LEAST_UNITS:
                continue
            del self._windows[name]
            values = peaks.cpu().double().numpy()
            share = float((values <= floor).mean())
            self.run.dead_shares.setdefault(name, []).append(share)
            # With inputs that hardly vary, each unit of a fresh layer is off with a chance of one half.
            by_chance = min(0.99, 0.5 + 1.75 / math.sqrt(units))
            # Chance does not put most units further below the floor than any rises above 0.
            is_far_off = units >= 2 * _LEAST_UNITS and (values <= floor - max(values.max(), 0)).mean() > 0.6
            is_first = self.run.is_fresh and min(steps) < 2 and max(steps) < _FIRST_STEPS
            if share > max(by_chance, _AT_FIRST if is_first else _LATER) or (is_first and is_far_off):
                dead[name] = share
        self.doubt = "too few rows have passed" if self._windows and not self.run.dead_shares else None
        self.find(
            dead,
            "Most units in {names} never fire",
            "Lower the learning rate, check the biases and the inputs' scale, or use a leaky activation.",
            f"Up to {max(dead.values(), default=0):.0%} pass on neither signal nor gradient.",
        )
