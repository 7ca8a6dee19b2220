"""Gradient clipping, guards, precision plugins, run health and exact resume for PyTorch Lightning."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so importing the kit costs nothing and picks neither of Lightning's two packages.
_MODULES = {
    "AdaptiveLossMixin": "balancing.mixin",
    "GradNorm": "balancing.rules",
    "NormRatio": "balancing.rules",
    "ShareBalancer": "balancing.rules",
    "concat_conditions": "batch",
    "expand_like": "batch",
    "to_model_input": "batch",
    "AdaGC": "callbacks.adagc",
    "AGC": "callbacks.agc",
    "AutoClip": "callbacks.auto_clip",
    "DataWaitMonitor": "callbacks.data_wait_monitor",
    "DelayedCompile": "callbacks.delayed_compile",
    "DeviceMonitor": "callbacks.device_monitor",
    "ExactResume": "callbacks.exact_resume",
    "GradClip": "callbacks.grad_clip",
    "GradMonitor": "callbacks.grad_monitor",
    "Heartbeat": "callbacks.heartbeat",
    "HoldSchedulers": "callbacks.hold_schedulers",
    "LossMonitor": "callbacks.loss_monitor",
    "LRSchedule": "callbacks.lr_schedule",
    "ManualGC": "callbacks.manual_gc",
    "NonFiniteGuard": "callbacks.nonfinite_guard",
    "Rollback": "callbacks.rollback",
    "RunRecorder": "callbacks.run_recorder",
    "SpeedMonitor": "callbacks.speed_monitor",
    "SpikeGuard": "callbacks.spike_guard",
    "StepCheckpoint": "callbacks.step_checkpoint",
    "StepProgressBar": "callbacks.step_progress_bar",
    "ValueClip": "callbacks.value_clip",
    "WandbReporter": "callbacks.wandb_reporter",
    "ZClip": "callbacks.zclip",
    "clip_grad_norm_": "core.functional",
    "grad_norm": "core.functional",
    "SyncedFSDPPrecision": "precision.fsdp",
    "MasterWeightsPrecision": "precision.master_weights",
    "fp32_state_dict": "precision.masters",
    "update_master_weights": "precision.masters",
    "SyncedMixedPrecision": "precision.mixed",
    "SyncedGradScaler": "precision.scaler",
    "basic_callbacks": "presets",
    "recovery_callbacks": "presets",
    "speed_callbacks": "presets",
    "wandb_callbacks": "presets",
    "load_run": "report.run",
}
__all__ = sorted(_MODULES)

if _TYPE_CHECKING:
    from .balancing.mixin import AdaptiveLossMixin as AdaptiveLossMixin
    from .balancing.rules import GradNorm as GradNorm
    from .balancing.rules import NormRatio as NormRatio
    from .balancing.rules import ShareBalancer as ShareBalancer
    from .batch import concat_conditions as concat_conditions
    from .batch import expand_like as expand_like
    from .batch import to_model_input as to_model_input
    from .callbacks.adagc import AdaGC as AdaGC
    from .callbacks.agc import AGC as AGC
    from .callbacks.auto_clip import AutoClip as AutoClip
    from .callbacks.data_wait_monitor import DataWaitMonitor as DataWaitMonitor
    from .callbacks.delayed_compile import DelayedCompile as DelayedCompile
    from .callbacks.device_monitor import DeviceMonitor as DeviceMonitor
    from .callbacks.exact_resume import ExactResume as ExactResume
    from .callbacks.grad_clip import GradClip as GradClip
    from .callbacks.grad_monitor import GradMonitor as GradMonitor
    from .callbacks.heartbeat import Heartbeat as Heartbeat
    from .callbacks.hold_schedulers import HoldSchedulers as HoldSchedulers
    from .callbacks.loss_monitor import LossMonitor as LossMonitor
    from .callbacks.lr_schedule import LRSchedule as LRSchedule
    from .callbacks.manual_gc import ManualGC as ManualGC
    from .callbacks.nonfinite_guard import NonFiniteGuard as NonFiniteGuard
    from .callbacks.rollback import Rollback as Rollback
    from .callbacks.run_recorder import RunRecorder as RunRecorder
    from .callbacks.speed_monitor import SpeedMonitor as SpeedMonitor
    from .callbacks.spike_guard import SpikeGuard as SpikeGuard
    from .callbacks.step_checkpoint import StepCheckpoint as StepCheckpoint
    from .callbacks.step_progress_bar import StepProgressBar as StepProgressBar
    from .callbacks.value_clip import ValueClip as ValueClip
    from .callbacks.wandb_reporter import WandbReporter as WandbReporter
    from .callbacks.zclip import ZClip as ZClip
    from .core.functional import clip_grad_norm_ as clip_grad_norm_
    from .core.functional import grad_norm as grad_norm
    from .precision.fsdp import SyncedFSDPPrecision as SyncedFSDPPrecision
    from .precision.master_weights import MasterWeightsPrecision as MasterWeightsPrecision
    from .precision.masters import fp32_state_dict as fp32_state_dict
    from .precision.masters import update_master_weights as update_master_weights
    from .precision.mixed import SyncedMixedPrecision as SyncedMixedPrecision
    from .precision.scaler import SyncedGradScaler as SyncedGradScaler
    from .presets import basic_callbacks as basic_callbacks
    from .presets import recovery_callbacks as recovery_callbacks
    from .presets import speed_callbacks as speed_callbacks
    from .presets import wandb_callbacks as wandb_callbacks
    from .report.run import load_run as load_run


def _load(package: str, name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(_import_module(f"{package}.{_MODULES[name]}"), name)


def __getattr__(name: str) -> object:
    return _load(__name__, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
