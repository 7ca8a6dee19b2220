"""Loss scaling inside a Trainer, with one scale on all ranks: the two mixed plugins, and the base of all three."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from ..core import arguments
from ..core.compat import is_dtensor
from ..core.functional import clip_grad_norm_
from ..core.gradients import scale_
from ..core.optimizers import parameters_of
from ..engine import compat
from ..engine.callback import KitCallback, Metrics, check_state_version
from ..engine.coordinator import join, members_of
from ..engine.framework import check_import_name, other_import_advice, pl
from . import compat as compat_precision
from .scaler import SyncedGradScaler, as_synced, device_type, real_gradients

STATE_VERSION = 1
_SCALE_KEYS = (  # Lightning files a plugin's state under its class name
    "SyncedMixedPrecision",
    "SyncedFSDPPrecision",
    "MasterWeightsPrecision",
    "MixedPrecision",
    "FSDPPrecision",
)


def choose_scaler(precision: str, scaler: Any, init_scale: float = 2.0**16) -> SyncedGradScaler | None:
    if not precision.startswith("bf16"):
        # The Trainer's device replaces this one at set-up.
        return SyncedGradScaler("cpu", init_scale) if scaler is None else as_synced(scaler)
    if scaler is not None:
        raise ValueError(f"{precision} has fp32's range and uses no scaler. Remove scaler=.")
    return None


def _averaged_parameters(trainer: pl.Trainer) -> frozenset[Tensor]:
    """Those whose gradients DDP makes equal. It goes by the set-up alone, so that every rank decides alike."""
    model = trainer.model
    if (
        not isinstance(model, DistributedDataParallel)
        or model.parameters_to_ignore
        or dist.get_world_size(model.process_group) != trainer.world_size
        or compat.runs_local_sgd(trainer)
        or any(map(is_dtensor, model.parameters()))
        # DDP never averages these, and with uneven shards each rank may thaw them at a step of its own.
        or not all(parameter.requires_grad for parameter in model.parameters())
        or any(getattr(callback, "rank_local", None) for callback in members_of(trainer, KitCallback))
    ):
        return frozenset()
    return frozenset(model.parameters())


class ScaledPrecision(pl.plugins.Precision):
    """Runs a ``SyncedGradScaler``, if the precision needs one. Goes first among a plugin's bases."""

    scaler: SyncedGradScaler | None
    _stock_key: ClassVar[str] = "MixedPrecision"  # where Lightning's own plugin looks for the scale
    _averaged: frozenset[Tensor] = frozenset()
    # Manual optimization: the parameters whose gradients a step of this batch has used up (None before the
    # first step), and those unscaled since the last backward.
    _stepped: frozenset[Tensor] | None = None
    _unscaled: frozenset[Tensor] = frozenset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2.0 also pickled two helpers."""
        vars(self).update({name: value for name, value in state.items() if name not in ("_replicas", "_accumulator")})

    def __str__(self) -> str:
        """With advice, where Lightning quotes the plugin to refuse it."""
        text = f"{type(self).__name__}({self.precision!r})"
        asker = compat_precision.asking_module()
        if (advice := other_import_advice(asker)) is not None:
            return f"{text} [{advice}]"
        if asker.endswith("strategies.fsdp"):
            return f"{text} [{self._advice_for_fsdp()}]"
        return text

    def _advice_for_fsdp(self) -> str:
        return "with FSDPStrategy, use SyncedFSDPPrecision"

    @property
    def _active(self) -> SyncedGradScaler | None:
        return self.scaler if self.scaler is not None and self.scaler.is_enabled() else None

    def _attach(self, module: nn.Module) -> pl.Trainer:
        """Call from ``convert_module``, a plugin's first sight of the Trainer."""
        check_import_name(module)
        if not isinstance(module, pl.LightningModule):
            raise TypeError(f"{type(self).__name__} is for a Trainer. Elsewhere, use SyncedGradScaler.")
        compat_precision.require_plugin(type(self).__name__, self)
        trainer = module.trainer
        self._trainer = trainer
        if isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy):
            raise ValueError(
                f"DeepSpeed scales the loss and keeps master weights itself. Remove {type(self).__name__} "
                f"and pass Trainer(precision={self.precision!r})."
            )
        if (scaler := self._active) is not None and trainer.state.fn == "fit":
            compat_precision.check_scaling_kernels(trainer.strategy.root_device)
            scaler._device = trainer.strategy.root_device.type
            if trainer.global_step == 0:
                scaler._overflows = 0
                scaler._stuck = 0
        if (trainer.state.fn == "fit" or trainer.optimizers) and self.kit_parts(trainer):
            join(trainer)
        return trainer

    def kit_parts(self, trainer: pl.Trainer) -> list[KitCallback]:
        return [] if self._active is None else [_ScaleMonitor(self)]

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._active is not None and self._trainer.state.fn == "fit":
            if any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
                raise ValueError("LBFGS cannot work with loss scaling. Use bf16, fp32 or another optimizer.")
            self._averaged = _averaged_parameters(self._trainer)
            self._tell_scaler(self._active, is_averaging=True)
        return model, optimizers, lr_schedulers

    def _tell_scaler(self, scaler: SyncedGradScaler, is_averaging: bool) -> None:
        """It needs no collective if all ranks are sure to hold the same gradients."""
        parameters = (p for optimizer in self._trainer.optimizers for p in parameters_of(optimizer))
        are_equal = is_averaging and bool(self._averaged) and self._averaged.issuperset(parameters)
        scaler._ranks_agree = self._trainer.world_size == 1 or are_equal

    def teardown(self) -> None:
        self._averaged = frozenset()
        self._stepped = None
        self._unscaled = frozenset()
        if (scaler := self._active) is not None:
            scaler._abandon_step()
            scaler._ranks_agree = False

    def pre_backward(self, tensor: Tensor, module: pl.LightningModule) -> Tensor:  # type: ignore[override]
        if (scaler := self._active) is not None:
            scaler._retire(OptState.STEPPED)
            self._unscaled = frozenset()
            if self._stepped:  # after zero_grad, a gradient from this backward may wait for the next batch
                self._stepped = frozenset(p for p in self._stepped if p.grad is not None)
            # Manual optimization may step after a backward under no_sync.
            syncs = getattr(module.trainer.model, "require_backward_grad_sync", False)
            self._tell_scaler(scaler, is_averaging=module.automatic_optimization or syncs)
            tensor = scaler.scale(tensor)
        return pl.plugins.Precision.pre_backward(self, tensor, module)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: pl.LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """With a scaler: unscale, run the hooks, and step unless a rank overflowed."""
        if (scaler := self._active) is None:
            return pl.plugins.Precision.optimizer_step(self, optimizer, model, closure, **kwargs)
        loss = closure()
        self._scale_shared_gradients_again(scaler, optimizer)
        scaler._retire(OptState.STEPPED)
        if not compat.is_unscaled(scaler, optimizer):
            scaler.unscale_(optimizer)
        compat_precision.run_step_hooks(self, model, optimizer)
        if loss is None and model.automatic_optimization:  # as in Lightning: no step, and the same scale
            scaler._abandon_step()
            return None
        result = scaler.step(optimizer, **kwargs)
        if model.automatic_optimization:
            scaler.update()
        else:
            self._stepped = frozenset(parameters_of(optimizer)).union(self._stepped or ())
            self._unscaled = self._unscaled.union(parameters_of(optimizer))
        return result

    def kit_finish_batch(self, trainer: pl.Trainer) -> None:
        """Under manual optimization, change the scale once for all the steps of the batch."""
        stepped = self._stepped
        self._stepped = None
        self._unscaled = frozenset()
        if (scaler := self._active) is None or stepped is None or (scale := compat.loss_scale(scaler)) is None:
            return
        before = scale.clone()
        scaler.update()
        # An optimizer that is still accumulating holds gradients at the old scale.
        waiting = dict.fromkeys(p for o in trainer.optimizers for p in parameters_of(o) if p not in stepped)
        scale_(real_gradients(waiting), scale / before)

    def _scale_shared_gradients_again(self, scaler: SyncedGradScaler, optimizer: Optimizer) -> None:
        """A parameter in two optimizers has one gradient, which must not be unscaled twice."""
        if self._unscaled and (scale := compat.loss_scale(scaler)) is not None:
            shared = [parameter for parameter in parameters_of(optimizer) if parameter in self._unscaled]
            self._unscaled = self._unscaled.difference(shared)
            scale_(real_gradients(shared), scale)

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        """Clip the true gradients, for fused optimizers too, and also before ``step`` has unscaled them."""
        if clip_val <= 0:
            return
        if isinstance(optimizer, pl.core.optimizer.LightningOptimizer):
            optimizer = optimizer.optimizer
        scaled = False
        if (scaler := self._active) is not None:
            scaler._retire(OptState.STEPPED)
            scaled = not compat.is_unscaled(scaler, optimizer)
            if scaled:
                self._scale_shared_gradients_again(scaler, optimizer)
                clip_val *= scaler.get_scale()
        if gradient_clip_algorithm != "value":
            self.clip_grad_by_norm(optimizer, clip_val)
            return
        for entries in real_gradients(parameters_of(optimizer)):
            limit = min(clip_val, torch.finfo(entries.dtype).max)
            if scaled:  # the scaler has yet to see an inf
                entries.copy_(entries.clamp(-limit, limit).where(entries.isfinite(), entries))
            else:
                entries.clamp_(-limit, limit)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        """torch's function raises on mixed meshes and sparse gradients, and its norm overflows in fp16."""
        parameters = parameters_of(optimizer)
        gradients = (p.grad for p in parameters if p.grad is not None)
        if any(map(is_dtensor, parameters)) or any(g.layout is not torch.strided or g.itemsize <= 2 for g in gradients):
            clip_grad_norm_(parameters, clip_val)
        else:
            super().clip_grad_by_norm(optimizer, clip_val)

    def state_dict(self) -> dict[str, Any]:
        if (scaler := self._active) is None:
            return {}
        counts = {"overflows": int(scaler._overflows), "overflows_at_floor": int(scaler._stuck)}
        return {"version": STATE_VERSION, **scaler.state_dict(), **counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "version" in state_dict:  # Lightning's own plugins write none
            check_state_version(type(self).__name__, state_dict, STATE_VERSION)
        self._load_scale(state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (scaler := self._active) is not None:
            checkpoint[self._stock_key] = scaler.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__qualname__ not in checkpoint:
            self._load_scale(next((checkpoint[k] for k in _SCALE_KEYS if "scale" in checkpoint.get(k, ())), {}))

    def _load_scale(self, state: dict[str, Any]) -> None:
        if (scaler := self._active) is not None and "scale" in state:
            scaler.load_state_dict(state)
            scaler._overflows = state.get("overflows", 0)
            scaler._stuck = state.get("overflows_at_floor", 0)


class _ScaleMonitor(KitCallback):
    """Tells the plugin where a batch ends, and logs the keys that ``SyncedMixedPrecision`` lists."""

    def __init__(self, plugin: ScaledPrecision) -> None:
        super().__init__()
        self.plugin = plugin

    def kit_after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.plugin.kit_finish_batch(trainer)

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        scaler = self.plugin.scaler
        if scaler is None or (scale := compat.loss_scale(scaler)) is None:
            return {}
        return {"precision/loss_scale": scale, "precision/overflows": scaler._overflows}


class AutocastPrecision(ScaledPrecision):
    """The arguments of a mixed-precision plugin, and its device, which by default is the Trainer's."""

    _stock_arguments: ClassVar[dict[str, Any]] = {}  # for the constructor of Lightning's plugin

    def __init__(
        self,
        precision: str = "16-mixed",
        device: str | torch.device | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        precision = arguments.choice("precision", precision, ("16-mixed", "bf16-mixed"))
        with warnings.catch_warnings():  # Lightning builds a scaler of its own, which is dropped below
            warnings.filterwarnings("ignore", message=".*CUDA is not available")
            super().__init__(precision, **self._stock_arguments)  # type: ignore[call-arg]
        self.scaler = choose_scaler(precision, scaler)
        self._asked_device = None if device is None else device_type(device)
        self.device = self._asked_device or "cpu"

    def convert_module(self, module: nn.Module) -> nn.Module:
        self.device = self._attach(module).strategy.root_device.type
        name = type(self).__name__
        if self._asked_device not in (None, self.device):
            raise ValueError(
                f"{name}(device={self._asked_device!r}) would do nothing in a Trainer that runs on "
                f"{self.device}. Leave device out."
            )
        return module


@compat_precision.pickled_by_public_name
class SyncedMixedPrecision(AutocastPrecision, pl.plugins.MixedPrecision):  # type: ignore[misc]
    """Lightning's ``MixedPrecision`` on a ``SyncedGradScaler``.

    All ranks skip the same steps. Every ``on_before_optimizer_step`` hook sees unscaled gradients, with fused
    optimizers too, and the scale changes once per batch however many optimizers step.

    | Key | Meaning |
    |---|---|
    | ``precision/loss_scale`` | the scale for the next step |
    | ``precision/overflows`` | optimizer steps that the scaler has skipped so far |

    Args:
        precision: "16-mixed", or "bf16-mixed", which needs no scaler and logs nothing.
        device: The device type for autocast. The Trainer's by default.
        scaler: A ``SyncedGradScaler`` with other settings. One of torch's scalers is turned into one.

    Example::

        Trainer(plugins=[SyncedMixedPrecision("16-mixed")])
    """

    _stock_arguments: ClassVar[dict[str, Any]] = {"device": "cpu"}


@compat_precision.pickled_by_public_name
class SyncedFSDPPrecision(AutocastPrecision, pl.plugins.FSDPPrecision):  # type: ignore[misc]
    """``SyncedMixedPrecision`` for ``FSDPStrategy``, which accepts only subclasses of ``FSDPPrecision``.

    The arguments and logged keys are those of ``SyncedMixedPrecision``.

    Example::

        Trainer(strategy="fsdp", plugins=[SyncedFSDPPrecision("16-mixed")])
    """

    _stock_key = "FSDPPrecision"

    def forward_context(self) -> AbstractContextManager[Any]:
        """Lightning's own always names CUDA."""
        return torch.autocast(self.device, torch.bfloat16 if self.precision == "bf16-mixed" else torch.float16)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:  # type: ignore[override]
        """Only the wrapped model knows how its parameters are sharded."""
        if len(self._trainer.optimizers) > 1:
            raise ValueError(
                "Under FSDPStrategy, clip_gradients cannot clip one of several optimizers by norm. "
                "Use GradClip(optimizers=[...])."
            )
        assert self._trainer.model is not None
        clip_grad_norm_(self._trainer.model, clip_val)
