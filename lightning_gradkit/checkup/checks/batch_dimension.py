"""A recurrent or attention layer that runs over the batch.

Sizes alone cannot tell, so the batch's axis is followed from the loader through the step. Wherever an operation
leaves it in doubt, the trail ends and nothing is reported.
"""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from ...engine.framework import pl
from ..check import Check, Find
from ..run import Run
from ..samples import is_plain, leaves, tensors_in
from ..tracer import Call

_RECURRENT = frozenset(("lstm", "gru", "rnn_tanh", "rnn_relu"))
_RECURRENT_ARGUMENTS = 9  # the last is batch_first, unless the sequences are packed
_ATTENTION = {"multi_head_attention_forward": 0, "scaled_dot_product_attention": -2}  # the sequence's axis
_REARRANGE = frozenset(("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t", "get"))
_KEEP_AXES = frozenset(
    (
        *("linear", "embedding", "layer_norm", "batch_norm", "dropout", "relu", "gelu", "silu", "tanh", "sigmoid"),
        *("add", "sub", "mul", "div", "to", "float", "contiguous", "clone", "one_hot", "conv1d"),
    )
)
_LEAST_STEPS = 2
_MOST_STEPS = 0.6  # on a few, a sequence is as long as the batch by chance


def _moved_axis(source: Tensor, axis: int, view: Tensor) -> int | None:
    """Where a view of the same memory has an axis: the one with its size and stride."""
    if view.data_ptr() != source.data_ptr():
        return None
    wanted = source.shape[axis], source.stride(axis)
    places = [place for place, found in enumerate(zip(view.shape, view.stride(), strict=True)) if found == wanted]
    return places[0] if len(places) == 1 else None


def _size_from_labels(tensors: list[Tensor]) -> int:
    """Without a batch size, only a label for each sample tells the batch's axis from time. 0 if there is none."""
    sequences = max(tensors, key=Tensor.numel)
    vectors = [tensor for tensor in tensors if tensor.ndim == 1 and not bool((tensor[1:] > tensor[:-1]).all())]
    tables = [tensor for tensor in tensors if tensor.ndim == 2 and tensor.shape[1] not in sequences.shape[:2]]
    sizes = {len(labels) for labels in vectors + tables} & set(sequences.shape[:2])  # times and masks are left out
    return sizes.pop() if len(sizes) == 1 else 0


class BatchDimension(Check):
    name = "batch_dimension"
    needs_trace = True

    def __init__(self, run: Run, find: Find) -> None:
        super().__init__(run, find)
        self._axes = WeakIdKeyDictionary()
        self._size = 0
        self._traces = 0
        self._is_shuffled = False
        self._suspects: dict[str, tuple[str, bool]] = {}  # by name: the message, and whether it is attention
        self._attends_within_samples = False
        self._steps: Counter[str] = Counter()

    def begin_trace(self, batch: Any) -> None:
        tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim]
        loader = self.run.trainer.train_dataloader
        self._is_shuffled = False
        self._size = 0
        is_stacked = False
        if isinstance(loader, DataLoader):
            self._is_shuffled = isinstance(loader.sampler, RandomSampler | WeightedRandomSampler)
            self._size = loader.batch_size or 0
            is_stacked = self._size > 0 and loader.collate_fn is default_collate and self._arrives_unchanged()
        self._traces += 1
        if is_stacked and tensors:
            self._size = len(tensors[0])  # an epoch's last batch is shorter
        elif not self._size and tensors:
            self._size = _size_from_labels(tensors)
        for tensor in tensors if self._size > 1 else ():
            if is_stacked and len(tensor) == self._size:
                self._axes[tensor] = 0
            elif tensor.shape[:2].count(self._size) == 1:
                self._axes[tensor] = tensor.shape.index(self._size)

    def _arrives_unchanged(self) -> bool:
        owners = [owner for owner in (self.run.module, getattr(self.run.trainer, "datamodule", None)) if owner]
        hooks = ("on_before_batch_transfer", "on_after_batch_transfer")
        return all(
            getattr(type(owner), hook) is getattr(pl.LightningModule, hook) for owner in owners for hook in hooks
        )

    def on_call(self, call: Call) -> None:
        if not self._axes:
            return
        source = next((value for value in leaves(call.args, 2) if is_plain(value) and value in self._axes), None)
        if source is None:
            return
        axis = self._axes[source]
        if source is call.input:
            self._judge(call, source, axis)
        result = call.result[0] if isinstance(call.result, tuple) and call.result else call.result
        if is_plain(result) and result is not source:
            new_axis = self._follow(call.name, source, axis, result)
            if new_axis is not None:
                self._axes[result] = new_axis
        elif result is source and source.shape[axis : axis + 1] != (self._size,):
            del self._axes[source]

    def _follow(self, name: str, source: Tensor, axis: int, result: Tensor) -> int | None:
        if name in _REARRANGE or name in ("unsqueeze", "squeeze", "getitem"):
            moved = _moved_axis(source, axis, result)
            if moved is not None or name in _REARRANGE:
                return moved
        if result.shape[axis : axis + 1] != (self._size,) or result.shape[:axis] != source.shape[:axis]:
            return None
        is_certain = name in _KEEP_AXES and (result.ndim == source.ndim or name in ("embedding", "one_hot"))
        return axis if is_certain or result.shape[:-1].count(self._size) <= 1 else None

    def _judge(self, call: Call, sequence: Tensor, axis: int) -> None:
        is_attention = call.name in _ATTENTION
        if is_attention:
            time = _ATTENTION[call.name] % sequence.ndim
        elif call.name in _RECURRENT and len(call.args) == _RECURRENT_ARGUMENTS and isinstance(call.args[3], bool):
            time = int(call.args[-1])
        else:
            return
        if time != axis:
            self._attends_within_samples |= is_attention
            return
        # One long sequence is how a set of samples, or a stream that the loader cuts in order, is meant to be read.
        is_one_sequence = sequence.numel() == self._size * sequence.shape[-1]
        if (is_one_sequence and (is_attention or not self._is_shuffled)) or sequence.ndim < 3:
            return
        site = call.site()
        name = self.run.parts.name_of(site.module) or site.line
        if call.name == "scaled_dot_product_attention":
            advice = "Put the sequence in the second last axis"
        elif getattr(site.module, "batch_first", False):
            advice = "It has batch_first=True, so remove the transpose in front of it"
        else:
            advice = "Pass batch_first=True, or transpose its input"
        message = (
            f"{name} runs over the {self._size} samples of the batch as if they were a sequence ({site.line}), so "
            f"samples mix and positions do not. {advice}."
        )
        self._suspects[name] = message, is_attention

    def end_trace(self) -> None:
        """A model that attends along both axes, as some tabular and protein models do, means it."""
        names = [
            name for name, (_, attends) in self._suspects.items() if not (attends and self._attends_within_samples)
        ]
        self._steps.update(names)
        sure = [name for name in names if self._steps[name] >= max(_LEAST_STEPS, _MOST_STEPS * self._traces)]
        suspects = self._suspects
        self.find(sure, lambda new: suspects[new[0]][0])
        self._axes.clear()
        self._suspects = {}
