"""The clippers that learn their limit from earlier steps."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..core import arguments
from ..core.devices import HOST, beside, host_scalar, upload
from ..core.gradients import clip_factor
from ..core.sharding import Layout, Norms
from ..engine.framework import pl
from ..engine.layouts import check_whole_parameters
from ..engine.step import StepRecord
from .clipper import Clipper

State = dict[str, Tensor]


class Learnt(NamedTuple):
    """One optimizer's statistics, and the names of the tensors that they are about."""

    state: State
    names: list[str]  # empty in version 1


class AdaptiveClipper(Clipper):
    """Keeps a few tensors for each optimizer, beside the norms, and moves them on after healthy steps only."""

    kit_state_version = 2
    norm_type = 2.0

    def kit_reset(self) -> None:
        self._learnt: dict[int, Learnt] = {}  # by optimizer
        self._before_fit: list[Learnt] = []
        self._layouts: dict[int, Layout] = {}
        self._name_of = WeakTensorKeyDictionary()
        self._used_names: set[str] = set()

    def kit_check_trainer(self, trainer: pl.Trainer) -> None:
        super().kit_check_trainer(trainer)
        self._before_fit = list(self._learnt.values())
        self.kit_undo.callback(self._layouts.clear)

    def _shape_state(self, state: State, step: StepRecord) -> State:
        """Return the state, empty at first, in the shapes that ``_advance`` will return."""
        return state

    def _advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        """Return the factor and the next state, as new tensors and with no host read."""
        raise NotImplementedError

    def _inherit(self, names: list[str], old_names: list[str | None], earlier: list[Learnt]) -> Learnt:
        """The state for other tensors than before. ``earlier`` ends with the optimizer that had most of them."""
        return Learnt(earlier[-1].state if earlier else {}, names)

    def propose(self, step: StepRecord) -> Tensor:
        index = step.optimizer_index
        if self._layouts.get(index) is not step.layout:
            self._follow_parameters(index, step.layout)
        known, names = self._learnt[index]
        state = self._shape_state({key: beside(value, step.edited.present) for key, value in known.items()}, step)
        norms = self._included_norms(step)
        factor, following = self._advance(state, norms)
        # A loss that is switched off says nothing about the norms to come, and would teach a limit of 0.
        has_signal = norms.total() > 0
        if step.on_host:  # the norms may still be on the device, after an edit
            learns = has_signal if step.healthy else torch.zeros_like(has_signal)
        else:
            learns = has_signal & step.healthy
        self._learnt[index] = Learnt({key: following[key].where(learns, state[key]) for key in state}, names)
        return self._on_included(step, factor.where(has_signal, 1.0))

    def _follow_parameters(self, index: int, layout: Layout) -> None:
        """A tensor is known by its identity, and after a load by its name. A new one under an old name is new."""
        names = _numbered(layout.names)
        old_names: list[str | None] = list(names)
        for slot, parameter in zip(layout.slots, layout.parameters, strict=True):
            old_names[slot] = self._name_of.get(parameter, None if names[slot] in self._used_names else names[slot])
            self._name_of[parameter] = names[slot]
        self._used_names.update(names)
        earlier = list(self._before_fit)
        if own := self._learnt.get(index):
            earlier.append(Learnt(own.state, own.names or names))

        def shared(each: Learnt) -> int:
            return len(set(old_names).intersection(each.names))

        related = sorted(filter(shared, earlier), key=shared)
        self._learnt[index] = self._inherit(names, old_names, related)
        self._layouts[index] = layout

    def kit_save_state(self) -> dict[str, Any]:
        return {
            "states": {index: each.state for index, each in self._learnt.items()},
            "names": {index: each.names for index, each in self._learnt.items()},
        }

    def kit_load_state(self, state: dict[str, Any]) -> None:
        names = state.get("names", {})
        self._learnt = {index: Learnt(each, names.get(index) or []) for index, each in state["states"].items()}
        self._before_fit = list(self._learnt.values())
        self._layouts.clear()
        self._name_of.clear()
        self._used_names.clear()

    def kit_save_statistics(self) -> Any:
        return self.kit_save_state()

    def kit_load_statistics(self, statistics: Any) -> None:
        self.kit_load_state(statistics)


def _numbered(names: Sequence[str]) -> list[str]:
    """Each rank's own tensor comes under the same name."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append(f"{name}#{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return numbered


class ZClip(AdaptiveClipper):
    """Clip a norm that lies far above the moving average: the further above, the closer to the average.

    From arXiv 2504.02507. Nothing is clipped in warm-up, so add ``GradClip`` for a fixed ceiling.

    Args:
        alpha: The share of the old mean and variance that each step keeps.
        z_threshold: How many standard deviations above the mean a norm may lie.
        warmup_steps: The finite steps that set the first mean and variance.
    """

    def __init__(
        self,
        alpha: float = 0.97,
        z_threshold: float = 2.5,
        warmup_steps: int = 25,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.alpha = arguments.number("alpha", alpha, above=0, below=1)
        self.z_threshold = arguments.number("z_threshold", z_threshold, above=0)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=2)  # one norm has no variance

    def _shape_state(self, state: State, step: StepRecord) -> State:
        return state or dict.fromkeys(("count", "mean", "variance"), torch.zeros_like(step.edited.total()))

    def _advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norm = measured.total()
        mean = state["mean"]
        variance = state["variance"]
        # A warm-up of nothing but zeros would clip to zero for ever, so it starts again.
        count = state["count"].where((mean > 0) | (state["count"] < self.warmup_steps), 0)
        warm = count >= self.warmup_steps
        deviation = variance.sqrt()
        z = (norm - mean) / (deviation + 1e-6)
        spike = warm & (z > self.z_threshold)
        clipped = (mean + self.z_threshold**2 * deviation / z).where(spike, norm)

        new_count = count + 1
        rate = new_count.reciprocal().masked_fill_(warm, 1 - self.alpha)
        new_mean = mean.lerp(clipped, rate)
        square = (clipped - new_mean) * (clipped - new_mean.where(warm, mean))  # Welford's form in warm-up
        following = {"count": new_count, "mean": new_mean, "variance": variance.lerp(square, rate)}
        return clip_factor(norm, clipped).where(spike, 1.0), following


class AutoClip(AdaptiveClipper):
    """Add the norm to the history, then clip to a percentile of it (Seetharaman et al. 2020).

    Args:
        percentile: From 0 to 100, interpolated linearly.
        history_size: How many of the latest norms count, up to a million.
    """

    def __init__(
        self,
        percentile: float = 10.0,
        history_size: int = 10_000,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.percentile = arguments.number("percentile", percentile, at_least=0, at_most=100)
        self.history_size = arguments.integer("history_size", history_size, at_most=1_000_000)

    def _shape_state(self, state: State, step: StepRecord) -> State:
        # The host does not know whether this norm will count, so it makes room. NaN is an empty place.
        room = step.edited.present.new_full((1,), math.nan)
        return {"history": torch.cat([room, *state.values()])[-self.history_size :]}

    def _advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norm = measured.total()
        history = torch.cat([state["history"][1:], norm[None]])
        history = history.where(history > 0, math.nan)  # version 0.1 also kept zeros
        return clip_factor(norm, _quantile(history, self.percentile / 100)), {"history": history}


def _quantile(values: Tensor, share: float) -> Tensor:
    """``nanquantile`` in the values' own dtype. That of torch 2.16 takes float64, which a device may lack."""
    last = (~values.isnan()).sum().sub(1).clamp_min(0)
    place = last.to(values.dtype) * share
    neighbours = torch.stack([place.floor(), place.ceil()]).long()
    below, above = values.sort().values.index_select(0, neighbours)  # NaN sorts last
    return below.lerp(above, place.frac())


class AdaGC(AdaptiveClipper):
    """Clip each tensor's gradient to a little above the moving average of its own clipped norm.

    The average starts from the tensor's smallest non-zero norm in warm-up, or else from its first after that.
    It rests while the tensor has no gradient, only zeros, or no optimizer.

    Args:
        relative_limit: The limit, as a multiple of the average (λ).
        beta: The share of the old average that each step keeps.
        warmup_steps: The finite steps that are clipped globally instead.
        warmup_max_norm: The global limit in warm-up.
    """

    def __init__(
        self,
        relative_limit: float = 1.04,
        beta: float = 0.99,
        warmup_steps: int = 100,
        warmup_max_norm: float = 1.0,
        *,
        exclude: str | Sequence[str] | None = None,
        optimizers: int | Sequence[int] | None = None,
        log_every_n_steps: int | None = None,
        rank_local: str | Sequence[str] | None = None,
        joint: bool = False,
    ) -> None:
        super().__init__(exclude, optimizers, log_every_n_steps, rank_local, joint)
        self.relative_limit = arguments.number("relative_limit", relative_limit, at_least=1)
        self.beta = arguments.number("beta", beta, at_least=0, below=1)
        self.warmup_steps = arguments.integer("warmup_steps", warmup_steps, at_least=0)
        self.warmup_max_norm = arguments.number("warmup_max_norm", warmup_max_norm, above=0)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        check_whole_parameters(trainer, "AdaGC")

    def _inherit(self, names: list[str], old_names: list[str | None], earlier: list[Learnt]) -> Learnt:
        """The averages of tensors that have left the optimizer wait behind the others."""
        known: dict[str | None, float] = {}
        for each in earlier:
            known.update(zip(each.names, each.state["average"].tolist(), strict=False))
        gone = set(earlier[-1].names).difference(names, old_names) if earlier else set()
        averages = [known.get(name, 0.0) for name in (*old_names, *sorted(gone))]
        count = earlier[-1].state["count"] if earlier else host_scalar(0.0)
        return Learnt({"count": count, "average": upload(averages, torch.float64, HOST)}, [*names, *sorted(gone)])

    def _advance(self, state: State, measured: Norms) -> tuple[Tensor, State]:
        norms = measured.per_tensor[2.0]
        warm = state["count"] >= self.warmup_steps
        average, waiting = state["average"].tensor_split([len(norms)])
        average = average.where(average > 0, norms)
        own = (self.relative_limit * average / norms).where(norms > 0, 1.0).clamp_max(1.0)
        factors = own.where(warm, clip_factor(measured.total(), self.warmup_max_norm))
        clipped = factors * norms
        moved = average.lerp(clipped, 1 - self.beta).where(norms > 0, average)
        smallest = average.minimum(clipped).where(norms > 0, average)
        following = moved.where(warm, smallest)
        following = torch.cat([following, waiting]) if len(waiting) else following
        return factors, {"count": state["count"] + 1, "average": following}
