"""Everything that a rollback returns together, as this rank holds it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from ..core.compat import local_shard, reshard
from ..core.devices import read_scalars
from ..core.host_copy import as_tensors, capture, restore, stored_bytes
from ..core.host_memory import format_size, free_memory
from ..core.names import check_patterns, matches, without_wrappers
from ..core.optimizers import parameters_of
from ..core.sample import Sample, has_numbers
from ..core.warning import warn
from ..engine import compat
from ..engine.callback import KitCallback
from ..engine.collectives import gather_numbers, on_any_rank
from ..engine.coordinator import callbacks_of, members_of
from ..engine.exact_weights import digit_keeper
from ..engine.framework import pl
from ..engine.gradient_callback import pass_of
from .optimizer_state import OptimizerStates, own_masters

_SAMPLED_ENTRIES = 16  # of a frozen parameter, to see whether it changes
_LARGEST_STATISTIC = 2**16  # entries of a buffer that is copied before the step's forward pass


@dataclass
class Snapshot:
    """The state before the update of ``step``.

    Attributes:
        rates: Those in effect, by optimizer and group.
        nonfinite: How many trained tensors held NaN or inf, as a table of forbidden transitions does by design.
        is_stand_in: It was taken after a resume, in place of one that the checkpoint did not hold.
    """

    step: int
    rates: dict[int, list[float]] = field(default_factory=dict)
    nonfinite: int = 0
    is_stand_in: bool = False
    weights: Any = None
    rest: Any = None
    statistics: Any = None


class TrainingState:
    """Weights, their averages, buffers, masters, optimizer state, loss scale and the kit's statistics.

    Parameters that are frozen or in no optimizer are left out until they are trained, or are seen to change, as a
    teacher's or a target network's do. Make it between two steps, once lazy modules have their weights.
    """

    def __init__(self, trainer: pl.Trainer, optimizers: Sequence[Optimizer], exclude: Sequence[str]) -> None:
        self.trainer = trainer
        self._optimizers = OptimizerStates(optimizers)
        self._exclude = exclude
        named = self._named_tensors()
        check_patterns("exclude", exclude, list(named))
        spread = any(pass_of(trainer).layout(trainer, index).spread for index in range(len(trainer.optimizers)))
        self.is_whole = not spread and not self._optimizers.are_sharded  # on every rank, as under plain DDP
        own = set(map(id, trainer.lightning_module.parameters()))
        idle = own - {id(p) for optimizer in trainer.optimizers for p in parameters_of(optimizer)}
        parameters = {name: p for name, p in named.items() if isinstance(p, nn.Parameter)}
        self._frozen: dict[str, Tensor] = {n: p for n, p in parameters.items() if not p.requires_grad or id(p) in idle}
        self._dtypes = {name: parameter.dtype for name, parameter in parameters.items()}
        self._samples: dict[str, np.ndarray] = {}
        self._early_buffers: dict[Any, Tensor] = {}

    def _named_tensors(self) -> dict[str, Tensor]:
        reshard(self.trainer.strategy.model or self.trainer.lightning_module)
        modules: dict[str, nn.Module] = {"": self.trainer.lightning_module}
        for callback in callbacks_of(self.trainer, pl.Callback):  # WeightAveraging, for one
            averages = {name: each for name, each in vars(callback).items() if isinstance(each, AveragedModel)}
            modules |= {f"{callback.state_key}.{name}": average for name, average in averages.items()}
        return {
            without_wrappers(name): tensor
            for prefix, each in modules.items()
            for name, tensor in (*each.named_parameters(prefix), *each.named_buffers(prefix))
        }

    def _trained(self) -> dict[int, Tensor]:
        return {id(p): p for optimizer in self._optimizers.outer for p in parameters_of(optimizer)}

    def _inputs(self) -> dict[Any, Tensor]:
        """What a forward pass reads, as far as it can change."""
        ours = self._trained()
        others = {id(p) for optimizer in self.trainer.optimizers for p in parameters_of(optimizer)} - ours.keys()
        named = self._named_tensors()
        inputs: dict[Any, Tensor] = {}
        for name, tensor in named.items():
            is_trained = id(tensor) in ours and tensor.requires_grad
            if name not in self._frozen and (is_trained or not (id(tensor) in others or matches(name, self._exclude))):
                inputs[name] = tensor
        listed = set(map(id, named.values()))
        for index, optimizer in enumerate(self._optimizers.outer):
            unlisted = [p for p in parameters_of(optimizer) if id(p) not in listed]
            inputs |= {(index, place): p for place, p in enumerate(unlisted + own_masters(optimizer))}
        return inputs

    def _with_masters(self, inputs: dict[Any, Tensor]) -> dict[Any, Tensor]:
        keeper = digit_keeper(self.trainer)
        masters = {} if keeper is None else keeper.hidden_tensors()
        return inputs | {(name, "master"): master for name, master in masters.items() if name in inputs}

    def _capture_weights(self, inputs: dict[Any, Tensor], spare: Any = None) -> dict[Any, Any]:
        """During a step, a parameter may show its master. It is stored in its own dtype."""
        weights = {}
        for key, tensor in self._with_masters(inputs).items():
            dtype = self._dtypes.get(key, tensor.dtype)
            own = tensor if tensor.dtype == dtype else local_shard(tensor).detach().to(dtype)
            weights[key] = capture(own, (spare or {}).get(key))
        return weights

    def note_buffers(self) -> None:
        """Before a step that may end in a snapshot, whose forward pass will change BatchNorm's statistics."""
        buffers = {key: each for key, each in self._inputs().items() if not isinstance(each, nn.Parameter)}
        small = {key: each for key, each in buffers.items() if each.numel() <= _LARGEST_STATISTIC}
        self._early_buffers = {key: each.detach().clone() for key, each in small.items() if has_numbers(each)}

    def fill(self, snapshot: Snapshot, spare: Snapshot | None) -> None:
        """Call it just before an update. It reuses the memory of ``spare``."""
        self._thaw(self._changed())
        spare = spare or Snapshot(0)
        snapshot.weights = self._capture_weights(self._inputs() | self._early_buffers, spare.weights)
        self._early_buffers = {}
        scaler = compat.active_scaler(self.trainer)
        scale = {} if scaler is None else {key: scaler.state_dict()[key] for key in ("scale", "_growth_tracker")}
        snapshot.rest = capture({"scale": scale, **self._optimizers.live()}, spare.rest)
        members = members_of(self.trainer, KitCallback)
        snapshot.statistics = capture({each.state_key: each.kit_save_statistics() for each in members})

    def return_to(self, snapshot: Snapshot) -> None:
        for key, tensor in self._with_masters(self._inputs()).items():
            if key in snapshot.weights:
                restore(snapshot.weights[key], tensor)
        if (scaler := compat.active_scaler(self.trainer)) is not None:
            scaler.load_state_dict(scaler.state_dict() | snapshot.rest["scale"])
        self._optimizers.restore(snapshot.rest)
        for member in members_of(self.trainer, KitCallback):
            if (own := snapshot.statistics.get(member.state_key)) is not None:
                member.kit_load_statistics(restore(own))

    @contextmanager
    def showing(self, snapshot: Snapshot, everything: bool) -> Iterator[None]:
        """Exchange the trained parameters with the snapshot's, one at a time, and back again.

        Buffers, teachers and target networks set the task, so they stay, unless ``everything`` is asked for.
        """
        ours = self._trained()

        def exchange(key: Any, tensor: Tensor) -> None:
            current = capture(tensor)
            restore(snapshot.weights[key], tensor)
            snapshot.weights[key] = current

        with ExitStack() as undo:
            for key, tensor in self._inputs().items():
                if key in snapshot.weights and (everything or id(tensor) in ours):
                    exchange(key, tensor)
                    undo.callback(exchange, key, tensor)
            yield

    @torch.no_grad()
    def count_nonfinite(self) -> int:
        """A collective: the trained tensors that hold NaN or inf, over all ranks."""
        shards = [local_shard(p).detach() for p in self._trained().values() if p.requires_grad]
        extremes = [torch.stack(each.aminmax()) for each in shards if has_numbers(each) and each.is_floating_point()]
        own = sum(read_scalars([~each.isfinite().all() for each in extremes]))
        return int(sum(count for (count,) in gather_numbers(self.trainer, [own])))

    def add_thawed(self, snapshot: Snapshot) -> None:
        """Before an update. Parameters that were frozen until now had these values all along."""
        awake = {name: parameter for name, parameter in self._frozen.items() if parameter.requires_grad}
        ours = self._trained() if awake else {}
        if thawed := self._thaw([name for name, parameter in awake.items() if id(parameter) in ours]):
            snapshot.weights |= self._capture_weights(thawed)

    def adopt(self, snapshot: Snapshot) -> bool:
        """Go on saving whatever a checkpoint's snapshot holds. False if it is a shard, or of another precision."""
        if not self.is_whole:
            return False
        self._thaw([name for name in self._frozen if name in snapshot.weights])
        self._changed()  # takes the first samples
        live = {key: tensor.dtype for key, tensor in self._with_masters(self._inputs()).items()}
        saved = {key: getattr(each, "dtype", live.get(key)) for key, each in as_tensors(snapshot.weights).items()}
        names = live.keys() & saved.keys()
        return all(live.get(key) == saved.get(key) for name in names for key in (name, (name, "master")))

    def _changed(self) -> list[str]:
        """The frozen parameters that have changed since the last call."""
        earlier = self._samples
        watched = {name: p for name, p in self._frozen.items() if not matches(name, self._exclude)}
        self._samples = Sample(watched, _SAMPLED_ENTRIES).read()
        return [n for n, now in self._samples.items() if not np.array_equal(now, earlier.get(n, now), equal_nan=True)]

    def _thaw(self, names: list[str]) -> dict[Any, Tensor]:
        return {name: self._frozen.pop(name) for name in names}

    def expected_bytes(self) -> int:
        """Of a snapshot on this rank, with the state that the optimizers will probably have."""
        weights = sum(map(stored_bytes, self._with_masters(self._inputs()).values()))
        return weights + self._optimizers.expected_bytes(has_masters=digit_keeper(self.trainer) is not None)

    def check_at_start(self) -> None:
        """A collective. Say what a snapshot takes and lacks, and refuse if it does not fit."""
        own_bytes = self.expected_bytes()
        needed = own_bytes * self.trainer.num_devices
        free, owner = free_memory(self.trainer.num_devices)
        if on_any_rank(self.trainer, needed > free):
            shortage = f"this {owner} has {format_size(free)} left" if needed > free else "another one has less"
            raise RuntimeError(
                f"Rollback needs {format_size(needed)} of host memory on each machine, and {shortage}. "
                "Ask for more memory, leave out constant buffers with Rollback(exclude=[...]), or shard the model "
                "over more machines."
            )
        pl.utilities.rank_zero_info(f"Rollback's snapshot takes {format_size(own_bytes)} of host memory a rank.")
        if hidden := self._optimizers.out_of_reach():
            warn(
                f"A rollback cannot restore the tensors in {', '.join(hidden)}. The weights and the rest of the "
                "optimizer's state will go back without them. Keep them in optimizer.state."
            )
