"""A release of torch or Lightning that lacks a private name is refused before the first step, by the feature's name."""

import sys
from functools import reduce

import lightning.pytorch as pl
import pytest
import torch
import torch.utils.checkpoint
from torch.distributed.fsdp import FullyShardedDataParallel

import lightning_gradkit as gk
from lightning_gradkit.core.requirements import TESTED_VERSIONS
from tests.support.pickled import SIDES, Net, loader
from tests.support.ranks import on_ranks
from tests.support.trainers import fp16_plugin, make_trainer

SIDE = SIDES["lightning"]
ROOTS = {"torch": torch, "pl": pl, "optimizer_module": sys.modules["torch.optim.optimizer"]}


def hide(monkeypatch, owner, name):
    """From the kit alone, for torch and Lightning still use the name themselves."""
    kind = type(owner)
    inherited = kind.__getattribute__

    def __getattribute__(self, asked):
        if asked == name and sys._getframe(1).f_globals["__name__"].startswith("lightning_gradkit."):
            raise AttributeError(name)
        return inherited(self, asked)

    monkeypatch.setattr(kind, "__getattribute__", __getattribute__, raising=False)


def remove(monkeypatch, trainer, path):
    root, *parents, name = path.split(".")
    owner = reduce(getattr, parents, ROOTS.get(root, trainer))
    if isinstance(owner, type):
        monkeypatch.delattr(next(kind for kind in owner.__mro__ if name in vars(kind)), name)
    elif isinstance(owner, type(sys)):
        monkeypatch.delattr(owner, name)
    else:
        hide(monkeypatch, owner, name)


def refusal(feature, name):
    return pytest.raises(RuntimeError, match=rf"^{feature} needs \S*{name}, which is missing .* {TESTED_VERSIONS}")


@pytest.mark.parametrize(
    ("feature", "path"),
    [
        ("GradClip", "trainer.fit_loop.epoch_loop._batches_that_stepped"),
        ("LossMonitor", "trainer.fit_loop._should_accumulate"),
        ("GradClip", "torch._foreach_norm"),
        ("GradClip", "torch._amp_foreach_non_finite_check_and_unscale_"),
        ("GradClip", "optimizer_module._global_optimizer_pre_hooks"),
        ("ValueClip", "torch._foreach_clamp_max_"),
        ("GradMonitor", "torch._foreach_sub_"),
        ("Rollback", "torch._foreach_copy_"),
        ("RunRecorder", "trainer._logger_connector._logged_metrics"),
        ("HoldSchedulers", "trainer.fit_loop.epoch_loop._update_learning_rates"),
        ("ExactResume", "trainer.fit_loop._last_train_dl_reload_epoch"),
        ("ExactResume", "trainer.fit_loop._load_combined_loader_states"),
        ("ExactResume", "pl.loops.fetchers._PrefetchDataFetcher"),
        ("ExactResume", "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers"),
        ("StepCheckpoint", "pl.callbacks.ModelCheckpoint._find_last_checkpoints"),
        ("StepCheckpoint", "trainer.checkpoint_callback._last_checkpoint_saved"),
        ("ActivationMonitor", "torch._C._are_functorch_transforms_active"),
    ],
)
def test_a_callback_is_refused(feature, path, monkeypatch):
    trainer = make_trainer(SIDE.build(feature), enable_checkpointing=feature == "StepCheckpoint")
    remove(monkeypatch, trainer, path)
    with refusal(feature, path.rpartition(".")[2]):
        trainer.fit(Net(), loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("feature", "kind", "name"),
    [
        ("GradClip", torch.optim.SGD, "_optimizer_step_pre_hooks"),
        ("GradClip", torch.amp.GradScaler, "_per_optimizer_states"),
    ],
)
def test_a_name_that_only_instances_have_is_missed_too(feature, kind, name, monkeypatch):
    trainer = make_trainer(SIDE.build(feature), plugins=[fp16_plugin()])
    hide(monkeypatch, object.__new__(kind), name)
    with refusal(feature, name):
        trainer.fit(Net(), loader())


@pytest.mark.parametrize(
    ("feature", "plugin", "path"),
    [
        ("SyncedGradScaler", "mixed", "torch.amp.GradScaler._unscale_grads_"),
        ("SyncedGradScaler", "mixed", "torch._amp_update_scale_"),
        ("SyncedMixedPrecision", "mixed", "pl.plugins.Precision._after_closure"),
        ("MasterWeightsPrecision", "masters", "torch._C._swap_tensor_impl"),
    ],
)
def test_a_plugin_is_refused(feature, plugin, path, monkeypatch):
    remove(monkeypatch, None, path)
    with refusal(feature, path.rpartition(".")[2]):
        SIDE.fit([], plugins=[SIDE.plugins()[plugin]])


def test_a_heartbeat_that_watches_for_stalls_is_refused(monkeypatch):
    monkeypatch.delattr(sys, "_current_frames")
    with refusal("Heartbeat", "_current_frames"):
        SIDE.fit([gk.Heartbeat(stall_seconds=60)])


def test_a_schedule_is_refused_if_torchs_schedulers_leave_no_mark(monkeypatch):
    monkeypatch.setattr(torch.optim.lr_scheduler.LRScheduler, "__init__", lambda *args, **kwargs: None)
    with refusal("LRSchedule", "_wrapped_by_lr_sched"):
        SIDE.fit([SIDE.build("LRSchedule")])


def test_the_mixin_is_refused(monkeypatch):
    remove(monkeypatch, None, "torch._C._current_graph_task_id")
    with refusal("AdaptiveLossMixin", "_current_graph_task_id"):
        SIDE.fit([], SIDE.balanced())


def fit_without(strategy, name):
    class Hiding(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            if isinstance(model := trainer.strategy.model, FullyShardedDataParallel):
                hide(monkeypatch, model._handle, name)

    with pytest.MonkeyPatch.context() as monkeypatch:
        options = {"use_orig_params": True} if strategy == "fsdp1" else {}
        trainer = make_trainer(Hiding(), gk.GradClip(), **on_ranks(strategy, **options))
        hide(monkeypatch, trainer.strategy, name)
        with refusal("GradClip", name):
            trainer.fit(Net(), loader())
    return trainer.global_step


@pytest.mark.parametrize(("strategy", "name"), [("ddp", "_model_averager"), ("fsdp1", "_prefetched")])
def test_a_strategy_is_refused_on_every_rank(two_ranks, strategy, name):
    assert two_ranks.run(fit_without, strategy, name) == [0, 0]
