import gc
import math
import multiprocessing
import os
import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_gradkit as gk
from lightning_gradkit.core.compat import local_shard
from tests.schedules.test_hold_schedulers import Halving
from tests.support.models import Regression, as_loader, flat_weights, make_batches
from tests.support.ranks import on_ranks
from tests.support.resuming import (
    Noisy,
    Rates,
    SaveAndDie,
    Stream,
    Validated,
    check_stops,
    cosine,
    run,
    shuffled,
    slow_but,
)
from tests.support.trainers import make_trainer
from tests.support.versions import fully_shard

DDP = {"strategy_factory": partial(on_ranks, "ddp")}
FSDP2 = {"strategy_factory": partial(on_ranks, "model_parallel", data_parallel_size=2, tensor_parallel_size=1)}
LOADERS = {
    "shuffled": shuffled(40),
    "workers": shuffled(40, num_workers=1, multiprocessing_context="fork"),
    "iterable": lambda: DataLoader(Stream(), batch_size=4),
    "stateful": shuffled(40, kind=StatefulDataLoader),
}


class Sharded(Noisy):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.parametrize("name", slow_but(LOADERS, "shuffled", "iterable"))
def test_each_rank_resumes_its_own_samples_and_streams(two_ranks, name):
    def case():
        options = {"model": Validated, "val_check_interval": 2, "accumulate_grad_batches": 2, **DDP}
        return check_stops(LOADERS[name], [3, 2, 3], **options)[0].model.seen

    first, second = two_ranks.run(case)
    assert first != second


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_step_checkpoints_with_a_schedule_and_the_bar(two_ranks, layout):
    def part(folder, **options):
        checkpoint, rates = gk.StepCheckpoint(3, folder, keep_last=2), Rates()
        callbacks = checkpoint, rates, gk.LRSchedule("cosine", 3, 15), gk.StepProgressBar(refresh_rate=2)
        options.update(DDP if layout == "ddp" else {"model": Sharded, **FSDP2})
        result = run(shuffled(40), *callbacks, kit=False, enable_progress_bar=True, **options)
        assert not result.complaints
        return flat_weights(result.model).tolist(), checkpoint.loss_history, rates.seen

    def case():
        whole = part("whole")
        part("saved", max_steps=7)
        return whole, part("saved", seed=1, ckpt="last")

    results = two_ranks.run(case)
    assert results[0] == results[1]
    whole, resumed = results[0]
    assert resumed[:2] == whole[:2]
    assert whole[1]["count"] == [2] * 15
    assert resumed[2] == cosine(range(7, 15), 3, 15, peak=0.01)
    assert sorted(os.listdir("saved")) == ["iter_12.ckpt", "iter_15.ckpt"]


def test_a_changed_world_size_is_named(two_ranks):
    two_ranks.run(lambda: run(shuffled(40), SaveAndDie(2), **DDP).complaints)
    shrunk = run(shuffled(40), SaveAndDie(2), ckpt="stop.ckpt")
    assert "world size changed from 2 to 1" in shrunk.complaints[0]
    grown = two_ranks.run(lambda: (result := run(shuffled(40), ckpt="stop.ckpt", **DDP)).complaints + result.model.seen)
    assert "world size changed from 1 to 2" in grown[0][0]
    assert "repeats samples" in grown[0][0]
    assert len(grown[0]) == len(grown[1]) == 1 + 2 + 10  # 24 of the epoch's 40 samples were used


def test_a_nan_on_one_rank_holds_the_schedules_on_both(two_ranks):
    def case():
        batches = make_batches(10, {0: math.nan, 4: math.nan} if dist.get_rank() else None)
        rates = Rates(), Rates()
        for model, callback, each in zip(
            (Regression(), Halving()), (gk.LRSchedule("cosine", 3), gk.HoldSchedulers()), rates, strict=True
        ):
            trainer = make_trainer(
                callback, gk.NonFiniteGuard(), each, use_distributed_sampler=False, **on_ranks("ddp")
            )
            trainer.fit(model, as_loader(batches))
        return [each.seen for each in rates]

    updates = [0, 0, 1, 2, 3, 3, 4, 5, 6, 7]
    assert two_ranks.run(case) == [[cosine(updates, 3, 10), [0.1 / 2**count for count in updates]]] * 2


def test_a_rank_whose_shard_is_frozen_keeps_the_schedule(two_ranks):
    def case():
        model, rates = Regression(), Rates()
        model.net[:4].requires_grad_(False)
        trainer = make_trainer(gk.LRSchedule("cosine", 3), rates, **on_ranks("fsdp1", use_orig_params=True))
        trainer.fit(model, as_loader(make_batches(20)))
        return rates.seen

    assert two_ranks.run(case) == [cosine(range(10), 3, 10)] * 2


@pytest.mark.slow
def test_four_ranks_are_exact_with_fixed_buckets_and_say_so_otherwise(four_ranks):
    def case():
        check_stops(shuffled(80), [3], strategy_factory=partial(on_ranks, "ddp", find_unused_parameters=True))
        return run(shuffled(80), ckpt="stop.ckpt", **DDP).complaints

    first, *others = four_ranks.run(case)
    assert "ddp_find_unused_parameters_true" in first[0]
    assert not any(others)


def test_a_full_disk_on_rank_zero_warns_and_keeps_the_older_checkpoint(two_ranks):
    class FullAtFour(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3 and self.global_rank == 0:
                patch("lightning.fabric.plugins.io.torch_io._atomic_save", side_effect=OSError("full")).start()

    def train():
        checkpoint = gk.StepCheckpoint(2, "saved", keep_last=1)
        trainer = make_trainer(checkpoint, enable_checkpointing=True, **on_ranks("ddp"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(FullAtFour(), as_loader(make_batches(10)))
        patch.stopall()
        return trainer.global_step, checkpoint.last_model_path, [str(each.message) for each in caught]

    results = two_ranks.run(train)
    assert [(step, os.path.basename(path)) for step, path, _ in results] == [(5, "iter_2.ckpt")] * 2
    assert any("iter_4.ckpt failed, and training goes on" in message for message in results[0][2])
    assert os.listdir("saved") == ["iter_2.ckpt"]


def without_offload(module, **_):
    """FSDP1 crashes when it offloads a state to the device that it is on."""
    configs = fsdp.FullStateDictConfig(offload_to_cpu=False), fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
    return fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, *configs)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_weights_that_on_train_start_changes_are_put_back_on_each_rank(two_ranks, layout):
    def on_train_start(self):
        for parameter in self.trainer.optimizers[0].param_groups[0]["params"]:
            local_shard(parameter.data).mul_(0.5)

    def case():
        model = type("Shrinks", (Sharded if layout == "fsdp2" else Noisy,), {"on_train_start": on_train_start})
        fsdp1 = {"strategy_factory": partial(on_ranks, "fsdp1", use_orig_params=True)}
        options = {"model": model, "max_epochs": 1, **{"ddp": DDP, "fsdp1": fsdp1, "fsdp2": FSDP2}[layout]}
        whole = run(shuffled(40), kit=False, **options)
        with patch("lightning.pytorch.strategies.fsdp._get_full_state_dict_context", without_offload):
            run(shuffled(40), SaveAndDie(2), **options)
            resumed = run(shuffled(40), seed=1, ckpt="stop.ckpt", **options)
        return resumed.complaints, flat_weights(resumed.model).tolist() == flat_weights(whole.model).tolist()

    assert two_ranks.run(case) == [([], True)] * 2


def test_batch_norm_under_ddp_raises_no_alarm(two_ranks):
    class Normalized(Noisy):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(8))

    two_ranks.run(lambda: check_stops(shuffled(40), [3], model=Normalized, max_epochs=1, **DDP) and None)


def test_a_checkpoint_between_two_rows_keeps_every_ranks_part_of_the_window(two_ranks):
    def losses(*stop, **options):
        result = run(shuffled(40), gk.LossMonitor(), *stop, max_epochs=1, log_every_n_steps=5, **DDP, **options)
        return [result.trainer.logger.column(key) for key in ("loss/mean", "loss/max", "data/samples_seen")]

    def case():
        whole = losses()
        losses(SaveAndDie(3))
        return whole, losses(seed=1, ckpt="stop.ckpt")

    (whole, resumed), _ = two_ranks.run(case)
    assert resumed == whole
    assert whole[2] == [40]


@pytest.mark.parametrize("ending", ["finished", "failed"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_worker_that_is_forked_after_the_fit_can_collect_its_garbage(two_ranks, layout, ending):
    def case():
        options = DDP if layout == "ddp" else {"model": Sharded, **FSDP2}
        stop = [SaveAndDie(3)] if ending == "failed" else []
        gc.collect()
        gc.disable()
        try:
            run(
                shuffled(40),
                gk.GradKit(),
                gk.StepCheckpoint(2, "saved", background=True),
                *stop,
                max_steps=4,
                **options,
            )
            worker = multiprocessing.get_context("fork").Process(target=gc.collect)
            worker.start()
        finally:
            gc.enable()
        worker.join(20)
        code = worker.exitcode
        worker.kill()
        return code

    assert two_ranks.run(case) == [0, 0]
