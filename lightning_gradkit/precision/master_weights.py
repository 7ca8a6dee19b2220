"""Half-precision weights that learn like fp32 ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core import arguments
from ..core.compat import is_dtensor, local_shard
from ..core.functional import grad_norm
from ..core.gradients import clip_factor
from ..core.names import matches, without_wrappers
from ..core.optimizers import parameters_of
from ..engine.callback import KitCallback
from ..engine.compat import is_accumulating
from ..engine.exact_weights import KeepsDigits, Pick
from ..engine.framework import pl
from ..engine.patches import shadow, wrap
from . import compat, kept, stored
from .compact_masters import CompactOptimizer, CompactStore
from .digits import HALF
from .frozen_updates import FrozenUpdates
from .full_masters import MasterOptimizer, MasterStore, _OnMasters, redirect_wrappers
from .master_callback import MasterCallback, reload_averages
from .scaling import ScaledPrecision, choose_scaler

_FIRST_SCALE = 2.0**15  # the usual 2**16 overflows on an fp16 loss
_latest_stores: "WeakKeyDictionary[nn.Module, MasterStore]" = WeakKeyDictionary()  # for the module's next Trainer


@compat.pickled_by_public_name
class MasterWeightsPrecision(ScaledPrecision, pl.plugins.HalfPrecision, KeepsDigits):  # type: ignore[misc]
    """Runs the model in bf16 or fp16, and your optimizer on fp32 master weights.

    From ``on_before_optimizer_step`` to the end of the step, the optimizer's parameters show their masters
    and unscaled fp32 gradients. At all other times, and in compact mode, hooks see half precision.

    | Key (fp16 only) | Meaning |
    |---|---|
    | ``precision/loss_scale`` | the scale for the next step |
    | ``precision/overflows`` | optimizer steps that the scaler has skipped so far |

    Args:
        precision: "bf16-true", or "16-true", which adds loss scaling.
        scaler: For "16-true", a ``SyncedGradScaler`` with other settings.
        keep_fp32: Names or patterns of submodules, parameters and buffers that are not cast, such as a moving
            average or rotary frequencies. A kept submodule widens its inputs and narrows its outputs.
        keep_inputs: Keys or indices of the batch's fields that are not cast, such as timesteps.
        compact: For "bf16-true": hold only the 16 bits that each weight lacks, and the optimizer's state in bf16.
            With AdamW that is 10 bytes a parameter in place of 16.

    Example::

        Trainer(plugins=[MasterWeightsPrecision("bf16-true", compact=True)])
    """

    # Older pickles lack these.
    keep_fp32: tuple[str, ...] = ()
    keep_inputs: tuple[str, ...] = ()
    compact = False
    _batches = 0
    _warned_of_inputs = False
    _checkpoint_dtype: torch.dtype | None = None  # of the weights that were loaded last
    _patched_trainer: pl.Trainer | None = None

    def __init__(
        self,
        precision: str = "bf16-true",
        *,
        scaler: torch.amp.GradScaler | None = None,
        keep_fp32: str | Sequence[str] | None = None,
        keep_inputs: str | int | Sequence[str | int] | None = None,
        compact: bool = False,
    ) -> None:
        precision = arguments.choice("precision", precision, ("bf16-true", "16-true"))
        pl.plugins.HalfPrecision.__init__(self, precision)  # type: ignore[arg-type]
        self._dtype = torch.bfloat16 if precision == "bf16-true" else torch.float16
        self.scaler = choose_scaler(precision, scaler, init_scale=_FIRST_SCALE)
        self.keep_fp32 = arguments.patterns("keep_fp32", keep_fp32)
        fields = [str(each) if isinstance(each, int) else each for each in arguments.listed(keep_inputs)]
        self.keep_inputs = arguments.patterns("keep_inputs", fields)
        self.compact = self.takes_clip_factors = arguments.flag("compact", compact)
        if self.compact and precision != "bf16-true":
            raise ValueError('compact=True needs "bf16-true", because only a bf16 number is half of an fp32 one.')
        self._store = CompactStore() if self.compact else MasterStore()
        self._optimizers: dict[Optimizer, MasterOptimizer] = {}
        self._module: nn.Module = nn.Module()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no ties to optimizers and no patches. Its next ``fit`` makes them again."""
        return {**vars(self), "_optimizers": {}, "_patched_trainer": None}

    def _advice_for_fsdp(self) -> str:
        mixed = self.precision.replace("true", "mixed")
        return f"FSDPStrategy keeps fp32 shards itself: there, use Trainer(precision={mixed!r}) in its place"

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [*super().kit_parts(trainer), MasterCallback(self._store), FrozenUpdates(self._store)]

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """Modules are built, and checkpoints loaded, in fp32. The cast comes after."""
        return nullcontext()

    def convert_module(self, module: nn.Module) -> nn.Module:
        if compat.is_fully_sharded(module):
            raise ValueError(
                "FSDP keeps fp32 shards itself, so remove MasterWeightsPrecision. Use "
                f"fully_shard(..., mp_policy=MixedPrecisionPolicy(param_dtype={self._dtype})), and for fp16 "
                "add SyncedMixedPrecision to scale the loss."
            )
        if self.compact and any(map(is_dtensor, module.parameters())):
            raise ValueError("compact=True works on one process and under DDP. For DTensors, remove it.")
        trainer = self._attach(module)
        compat.require_masters(type(self).__name__, pl.LightningModule)
        self._module = module
        self._store.swap_out(copy=True)  # if this is a copy that was made inside a step
        self._cast(module)
        kept.place_borders(module, self.keep_fp32, trainer.strategy.root_device)
        if self._patched_trainer is not trainer:  # for good: people also save after the fit
            self._patched_trainer = trainer
            wrap(ExitStack(), *compat.checkpoint_maker(trainer), self._make_checkpoint)
        if trainer.state.fn == "fit":
            self._start_fit(trainer)
        return module

    @torch.no_grad()
    def _cast(self, module: nn.Module) -> None:
        """Take the masters first. An earlier run's have the digits that the module has lost since."""
        earlier = _latest_stores.get(module, self._store)
        kept_values = {tensor: earlier.widest(tensor) for tensor in kept.kept_tensors(module, self.keep_fp32)}
        to_cast = {name: tensor for name, tensor in kept.named_tensors(module) if tensor not in kept_values}
        kept.warn_of_rounded_frequencies({n: t for n, t in to_cast.items() if not t.requires_grad}, self._dtype)
        # By name, because the cast may replace the Parameter objects.
        names = {t: name for name, t in to_cast.items() if isinstance(t, nn.Parameter) and not is_lazy(t)}
        inherited = {name for p, name in names.items() if p in earlier}
        masters = {
            name: earlier.widest(p)
            for p, name in names.items()
            if p.dtype != self._dtype or (name in inherited and earlier is not self._store)
        }
        self._store.keep_only(names)
        del to_cast, names  # so that each fp32 tensor is freed once its master is made
        compat.cast_module(module, self._dtype, kept_values)
        parameters = stored.parameters_by_name(module)
        while masters:
            name, values = masters.popitem()
            if name in inherited:  # round it afresh: the earlier run may have had another dtype or mode
                local_shard(parameters[name].data).copy_(local_shard(values))
            self._store.put(parameters[name], values)

    def _start_fit(self, trainer: pl.Trainer) -> None:
        self._batches = 0
        # Once unscaled, an fp16 gradient cannot be narrowed again for another optimizer.
        self._store.keeps_half_gradients = self._active is not None and not self._module.automatic_optimization
        if isinstance(self._store, CompactStore) and trainer.global_step == 0:
            self._store.steps = 0
        if (collector := compat.result_collector(trainer)) is not None:  # this process ends with the fit
            wrap(ExitStack(), *collector, _hand_over_masters)

    def convert_input(self, data: Any) -> Any:
        fields = kept.batch_fields(data)
        spared = {tensor for name, tensor in fields.items() if matches(name, self.keep_inputs)}
        self._batches += 1
        if not self._warned_of_inputs:
            to_cast = {name: tensor for name, tensor in fields.items() if tensor not in spared}
            self._warned_of_inputs = kept.warn_of_rounded_counts(to_cast, self._dtype, self._batches)
        cast = super().convert_input
        return apply_to_collection(data, Tensor, lambda t: t if t in spared else cast(t)) if spared else cast(data)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if isinstance(model, DistributedDataParallel):
            self._broadcast_masters(model)
        if self._trainer.state.fn == "fit":
            for optimizer in optimizers:
                self._tie(optimizer)
        trained = {parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)}
        for parameter in self._names():
            if parameter not in trained and not is_dtensor(parameter):
                self._store.move(parameter, torch.device("cpu"))
        return super().connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        self._store.swap_out(copy=True)
        while self._optimizers:
            self._optimizers.popitem()[1].release()
        self._store.accumulator.clear()
        self._store.move_to_host()  # as Lightning does with the model; a later fit carries on from them
        _latest_stores[self._module] = self._store
        super().teardown()

    @torch.compiler.disable(recursive=False)
    def backward(self, tensor: Tensor, model: pl.LightningModule, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        with self._accumulating(model):
            super().backward(tensor, model, *args, **kwargs)

    @torch.compiler.disable
    def _accumulating(self, module: pl.LightningModule) -> AbstractContextManager[None]:
        trainer = module.trainer
        accumulator = self._store.accumulator
        if module.automatic_optimization and not is_accumulating(trainer):
            accumulator.round_off()
            return nullcontext()
        parameters = dict.fromkeys(p for optimizer in trainer.optimizers for p in parameters_of(optimizer))
        if module.automatic_optimization:
            return accumulator.adding(parameters, lean=True)
        averages = getattr(trainer.model, "require_backward_grad_sync", False)
        return accumulator.adding(parameters, lean=False, averages=averages)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: pl.LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        tied = self._tie(optimizer)  # it is new if the Tuner has built the optimizers again
        step: Callable[..., Any] = partial(super().optimizer_step, optimizer, model, **kwargs)
        if self.compact:  # the optimizer's own step has been replaced
            result = step(closure)
        elif self._active is None and tied.drives_the_closure:
            with tied.stepping(with_gradients=not model.automatic_optimization):
                result = step(tied.in_half(closure))
        else:  # running the closure first spares a swap there and back
            loss = closure()
            with tied.stepping():
                result = step(lambda: loss)
        if not model.automatic_optimization:
            self._store.accumulator.note_step(parameters_of(optimizer))
            # Of the half-precision gradients, only copies were unscaled.
            self._unscaled = frozenset(p for p in self._unscaled if p.dtype not in HALF)
        return result

    def take_clip_factor(self, parameters: Sequence[Tensor], factor: Tensor) -> None:
        assert isinstance(self._store, CompactStore)
        factors = factor.unbind() if factor.ndim else [factor] * len(parameters)
        self._store.factors = dict(zip(parameters, factors, strict=True))

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """Nobody reads the gradients after the Trainer's own clip, so its factor can wait for the update."""
        hook = type(self._module).configure_gradient_clipping  # type: ignore[attr-defined]
        is_last = self._trainer.gradient_clip_val and hook is pl.LightningModule.configure_gradient_clipping
        if not (self.compact and is_last):
            super().clip_grad_by_norm(optimizer, clip_val)
        elif parameters := [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]:
            self.take_clip_factor(parameters, clip_factor(grad_norm(parameters), float(clip_val)))

    @torch.no_grad()
    def exact_values(self, parameters: Sequence[Tensor], pick: Pick) -> list[Tensor]:
        known = list(dict.fromkeys(filter(self._store.is_current, parameters)))
        masters = dict(zip(known, self._store.pick_masters(known, pick), strict=True))
        return [masters[parameter] if parameter in masters else pick(parameter) for parameter in parameters]

    def hidden_tensors(self) -> dict[str, Tensor]:
        return {name: local_shard(self._store.hidden(p)).detach() for p, name in self._names().items()}

    def gradient_sums(self) -> dict[Tensor, Tensor]:
        return self._store.accumulator.sums()

    def restore_gradient_sums(self, sums: Mapping[Tensor, Tensor]) -> None:
        self._store.accumulator.restore(sums)

    def state_dict(self) -> dict[str, Any]:
        """The masters (of a DTensor, the local shard) and the scale. It runs no collective.

        They are the live tensors, but in compact mode copies on the host. Edits to the parameters are not merged
        in, because they may be undone, as a swap with an average is. They are in the module's own state.
        """
        names = self._names()
        masters = {name: local_shard(self._store.master(p, on_host=self.compact)) for p, name in names.items()}
        every_name = stored.parameters_by_name(self._module)
        aliases = {name: names[p] for name, p in every_name.items() if p in names and names[p] != name}
        state = {"version": stored.MASTERS_VERSION, "masters": masters, "aliases": aliases, "local_shards": True}
        if isinstance(self._store, CompactStore):
            state["compact_steps"] = self._store.steps
        return {**super().state_dict(), **state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy the masters and the scale. The module's own weights are restored by whoever calls this."""
        self._load_masters(stored.masters_by_name(state_dict), state_dict["local_shards"])
        self._load_scale(state_dict)
        if isinstance(self._store, CompactStore):
            self._store.steps = state_dict.get("compact_steps", 0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Only rank 0's state is written, so DTensors are gathered. A sharded save is a collective in any case."""
        super().on_save_checkpoint(checkpoint)
        state = checkpoint[type(self).__qualname__]
        state["local_shards"] = False
        for parameter, name in self._names().items():
            master = stored.gathered(self._store.master(parameter)) if is_dtensor(parameter) else state["masters"][name]
            state["masters"][name] = master.cpu() if self._trainer.is_global_zero else None

    def _make_checkpoint(self, original: Callable[..., dict], weights_only: bool | None = False) -> dict[str, Any]:
        checkpoint = original(weights_only)
        key = type(self).__qualname__
        if weights_only:
            checkpoint[key] = self.state_dict()
            self.on_save_checkpoint(checkpoint)
        if "masters" in checkpoint.get(key, ()):
            stored.drop_unsaved_masters(checkpoint[key], checkpoint, self._module)
        return checkpoint

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        reload_averages(self._trainer, checkpoint)
        weights = stored.trained_weights(checkpoint)
        self._checkpoint_dtype = stored.half_dtype_of(weights)
        if type(self).__qualname__ not in checkpoint:
            # Saved by a subclass, or the reverse. Without masters, the module may have rounded the weights on loading.
            state = stored.find_masters(checkpoint)
            self._load_masters(weights if state is None else stored.masters_by_name(state), local_shards=False)

    def _load_masters(self, masters: dict[str, Tensor], local_shards: bool) -> None:
        self._store.accumulator.clear()
        loaded = stored.load_masters(self._store, self._module, masters, local_shards, self._checkpoint_dtype)
        if local_shards:  # a master that is younger than this state gives up its digits
            for younger in self._names().keys() - loaded:
                self._store.load(younger, local_shard(self._store.master(younger)).to(self._dtype))

    def _names(self) -> dict[Tensor, str]:
        """The parameters that have a master, a tied one with its first name."""
        return {p: without_wrappers(name) for name, p in self._module.named_parameters() if self._store.is_current(p)}

    def _tie(self, optimizer: Optimizer) -> MasterOptimizer:
        if optimizer not in self._optimizers:
            kind: Any = CompactOptimizer if self.compact else MasterOptimizer
            self._optimizers[optimizer] = kind(optimizer, self._store)
            redirect_wrappers(self._module)
        return self._optimizers[optimizer]

    @torch.no_grad()
    def _broadcast_masters(self, model: DistributedDataParallel) -> None:
        """DDP has sent rank 0's parameters to the others, whose masters may come from other seeds."""
        source = dist.get_global_rank(model.process_group, 0)
        for name, parameter in model.module.named_parameters():
            if name in model.parameters_to_ignore or is_dtensor(parameter) or parameter.dtype not in HALF:
                continue
            if parameter not in self._store and not parameter.requires_grad:
                continue
            self._store.prepare([parameter])
            values = self._store.master(parameter).contiguous()
            dist.broadcast(values, source, group=model.process_group)
            self._store.load(parameter, values)
            if not parameter.requires_grad:
                self._store.move(parameter, torch.device("cpu"))


def _hand_over_masters(original: Callable[..., Any], trainer: pl.Trainer, results: Any) -> Any:
    """The parent of spawned or forked ranks has never cast its module, which so takes all the digits."""
    weights = stored.fp32_state_dict(trainer)
    with ExitStack() as undo:
        shadow(undo, trainer.lightning_module, "state_dict", lambda: weights)
        return original(trainer, results)


for _helper in (MasterStore, MasterOptimizer, _OnMasters, CompactStore, CompactOptimizer, kept._Border):
    compat.pickled_by_public_name(_helper, inside=MasterWeightsPrecision)
