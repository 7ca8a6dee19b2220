"""The losses of training: what a step returns or sends backward, by kind of batch, between two rows."""

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.optim import Optimizer

from ..core import devices
from ..core.compat import is_dtensor
from ..core.warning import warn
from ..core.window import NamedMeans, Totals, merge
from ..engine import compat
from ..engine.backward_notes import are_gradients_dropped, current_scale
from ..engine.callback import Metrics
from ..engine.framework import pl
from ..engine.gradient_callback import GradientCallback, steps_of_batch
from .learning_rates import optimizer_index

Loss = Tensor | float
Report = tuple[dict[str, list[float]], int]  # one rank's totals by name, and its samples

_MAX_KINDS = 64
_REAL_KINDS = "biuf"  # numpy's booleans, integers and floats


def is_scalar(value: Any) -> bool:
    """Whether it is one floating-point number. Integers are more likely counts or labels."""
    if isinstance(value, Tensor):
        return value.ndim == 0 and value.is_floating_point()
    return isinstance(value, (float, np.floating))


def mean_of(value: Any) -> Loss | None:
    """A scalar of our own, as the model may reuse its tensor or keep a graph on it. None if it holds no numbers."""
    if type(value) is Tensor and value.is_cpu and not value.ndim and type(number := value.item()) is float:
        return number  # several times cheaper than a tensor operation
    if isinstance(value, Tensor):
        if value.is_complex() or value.is_nested or value.layout is not torch.strided or not value.numel():
            return None
        whole: Any = value.detach()
        if is_dtensor(whole):
            whole = whole.full_tensor()
        return whole.mean(dtype=devices.wide_dtype(whole.device)).as_subclass(Tensor)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return float(value.mean(dtype=np.float64)) if value.size and value.dtype.kind in _REAL_KINDS else None
    if isinstance(value, (list, tuple)) and value:
        means: list[Any] = [mean_of(item) for item in value]
        on_devices = {mean.device for mean in means if isinstance(mean, Tensor)}
        return None if len(on_devices) > 1 or any(mean is None for mean in means) else sum(means) / len(means)
    return None


class BackwardLosses:
    """Adds up the losses of ``manual_backward`` as their gradients add up, also over batches, by optimizer.

    An optimizer that steps several times in a batch, as a critic or LBFGS does, has the mean of those steps.

    Attributes:
        unstepped: The losses whose gradients wait for a step, by the place of their pass in its batch. Where two
            optimizers accumulate, the place tells whose they are.
    """

    def __init__(self) -> None:
        self.unstepped: dict[int, Loss] = {}
        self._passes = 0  # of this batch
        self._is_second_pass = False
        self._stepped: dict[int | None, list[Loss]] = defaultdict(list)

    @torch.compiler.disable  # training_step may be compiled
    def note_backward(self, trainer: pl.Trainer, scaled_loss: Tensor) -> None:
        if self.unstepped and are_gradients_dropped(trainer):
            if any(place < self._passes for place in self.unstepped):
                self._is_second_pass = True  # a sharpness-aware step evaluates the same loss again at other weights
            else:
                self.unstepped = {}
        if self._is_second_pass or not scaled_loss.is_floating_point():
            return
        loss = devices.number_if_free(compat.plain_scalar(scaled_loss)) / current_scale(trainer)
        earlier = self.unstepped.get(self._passes)
        self.unstepped[self._passes] = loss if earlier is None else earlier + loss
        self._passes += 1

    @torch.compiler.disable
    def note_step(self, trainer: pl.Trainer, optimizer: Optimizer) -> None:
        takes_all = len(trainer.optimizers) == 1 or not self._passes
        places = [place for place in self.unstepped if takes_all or place < self._passes]
        self._close(optimizer_index(trainer.optimizers, optimizer), places)

    def pop(self, trainer: pl.Trainer) -> dict[str, Loss]:
        """At a batch's end: the ``loss`` of its steps, and with several optimizers each one's, as ``opt<k>``."""
        if self.unstepped and are_gradients_dropped(trainer):  # an optimizer that the Trainer lacks has used them
            self._close(None, list(self.unstepped))
        parts = {index: _total(losses) / len(losses) for index, losses in self._stepped.items()}
        self._stepped.clear()
        self._passes = 0
        self._is_second_pass = False
        if not parts:
            return {}
        named = {f"opt{index}": loss for index, loss in parts.items() if index is not None}
        return {"loss": _total(list(parts.values())), **(named if len(trainer.optimizers) > 1 else {})}

    def _close(self, index: int | None, places: list[int]) -> None:
        if places:
            self._stepped[index].append(_total([self.unstepped.pop(place) for place in places]))
        self._is_second_pass = False


def _total(losses: list[Loss]) -> Loss:
    return sum(losses[1:], losses[0])


class LossWindow:
    """Each rank keeps its own part until a row is due, so the ranks talk only at optimizer steps.

    Attributes:
        own, own_samples: This rank's values and samples since the last row.
        ranks, ranks_per_batch: Of the run. Under tensor parallelism, several ranks report one batch.
    """

    def __init__(self) -> None:
        self.ranks = 1
        self.ranks_per_batch = 1
        self._nonfinite: dict[str, float] = {}
        self._start({}, 0)

    def _start(self, restored: Mapping[str, list[float]], samples: int, own: Report = ({}, 0)) -> None:
        self._restored = dict(restored)  # all ranks' part from before a resume
        self._samples = samples  # of all ranks, but for their own_samples
        self.own = NamedMeans(own[0])
        self.own_samples = own[1]

    def report(self) -> Report:
        return self.own.read(), self.own_samples

    def pop_row(self, reports: Sequence[Report]) -> dict[str, Loss]:
        """``reports`` are those of all ranks, or this one's alone."""
        window = self._window(reports)
        self._start({}, self._samples_seen(reports))
        row: dict[str, Loss] = {}
        for name, totals in sorted(window.items()):
            if name.startswith("grad/"):
                row[name] = totals.mean
            else:
                row[f"{name}/mean"] = totals.mean
                self._nonfinite[name] = self._nonfinite.get(name, 0) + totals.nonfinite
        row.update({f"{name}/nonfinite": count for name, count in self._nonfinite.items()})
        row["loss/max"] = window.get("loss", Totals()).maximum
        row["data/samples_seen"] = self._samples or math.nan
        return row

    def state_dict(self, reports: Sequence[Report]) -> dict[str, Any]:
        """For any number of ranks to go on from."""
        window = {name: list(totals) for name, totals in self._window(reports).items()}
        return {"window": window, "nonfinite": dict(self._nonfinite), "samples": self._samples_seen(reports)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start(state["window"], state["samples"])
        self._nonfinite = dict(state["nonfinite"])

    def rank_state(self) -> dict[str, Any]:
        """For this very rank to go on from, so that its sums round as in an unbroken run."""
        return {"own": list(self.report()), "restored": dict(self._restored), "samples": self._samples}

    def load_rank_state(self, state: Mapping[str, Any]) -> None:
        self._start(state["restored"], state["samples"], state["own"])

    def _window(self, reports: Sequence[Report]) -> dict[str, Totals]:
        copies = self.ranks_per_batch if len(reports) > 1 else 1
        return merge([self._restored, merge((totals for totals, _ in reports), copies)])

    def _samples_seen(self, reports: Sequence[Report]) -> int:
        """A lone report stands for each of the others too."""
        replicas = self.ranks // self.ranks_per_batch
        return self._samples + sum(samples for _, samples in reports) * replicas // len(reports)


class NormsByKind(GradientCallback):
    """Has the norms measured where no other callback does. It logs and saves nothing."""

    kit_optional = True

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}


def _label(value: Any) -> str | None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Size):
        return "x".join(map(str, value)) or "scalar"
    if isinstance(value, tuple) and len({type(item) for item in value}) > 1:  # one kind in parts: ("image", 256)
        return "_".join(str(_label(item)) for item in value)
    if isinstance(value, (list, tuple)):  # one per sample, as the default collate function leaves them
        labels = {_label(item) for item in value}
        return "mixed" if len(labels) > 1 else next(iter(labels), None)
    if value is None:
        return None
    return str(value.name if isinstance(value, enum.Enum) else value).replace("/", "_")


class Kinds:
    """The kinds seen so far, and those that have fed the coming optimizer step."""

    def __init__(self, group_by: Callable[[Any], Any] | None) -> None:
        self._group_by: Any = group_by
        self._known: set[str] = set()
        self._in_step: Counter[str] = Counter()

    def add_batch(self, trainer: pl.Trainer, batch: Any, means: NamedMeans) -> str | None:
        """Returns its kind. If it ends a step, that step's norm counts for each kind by its batches."""
        kind = None if batch is None else _label(self._group_by(batch))
        if kind is not None:
            kind = self._admit(kind)
            self._in_step[kind] += 1
        if compat.is_accumulating(trainer):
            return kind
        for step in steps_of_batch(trainer):
            if step.measured and step.has_gradients:
                orders = step.before.per_tensor
                norm = step.raw_norm(2.0 if 2.0 in orders else next(iter(orders)))
                for name, batches in self._in_step.items():
                    means.add(f"grad/{step.key_infix}kind/{name}/norm", norm.item() if step.on_host else norm, batches)
        self._in_step.clear()
        return kind

    def _admit(self, kind: str) -> str:
        if kind not in self._known and len(self._known) >= _MAX_KINDS:
            kind = "other"
            if kind not in self._known:
                warn(f"group_by gave over {_MAX_KINDS} kinds. Further ones count as 'other'.")
        self._known.add(kind)
        return kind

    def state_dict(self) -> dict[str, Any] | None:
        return None if self._group_by is None else {"known": sorted(self._known), "in_step": dict(self._in_step)}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        self._known = set(state["known"] if state else ())
        self._in_step = Counter(state["in_step"] if state else ())
