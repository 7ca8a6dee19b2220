"""Loss scaling on real ranks."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import lightning_gradkit as gk
from tests.precision.models import Manual, Net, Slope, assert_equal, masters, mixed, slopes
from tests.support.ranks import on_ranks
from tests.support.trainers import fp16_plugin, make_trainer
from tests.support.versions import DTensor, Replicate, Shard, distribute_tensor, fully_shard


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def one_overflows_and_one_has_no_gradients(fused):
    scaler, weight = gk.SyncedGradScaler("cpu", 8), nn.Parameter(torch.ones(1))
    optimizer, seen = torch.optim.SGD([weight], lr=0.25, fused=fused), []
    for first, second in [(math.inf, None), (1, math.nan), (1, None), (1, 1)]:
        optimizer.zero_grad()
        if (factor := (first, second)[dist.get_rank()]) is not None:
            scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((scaler.get_scale(), weight.item()))
    return seen


@pytest.mark.parametrize("fused", [False, True])
def test_all_skip_when_one_rank_overflows_and_another_has_no_gradients(two_ranks, fused):
    first, second = two_ranks.run(one_overflows_and_one_has_no_gradients, fused)
    assert first == [(4, 1), (2, 1), (2, 0.75), (2, 0.5)]
    assert second == [(4, 1), (2, 1), (2, 1), (2, 0.75)]


def mixed_meshes(fused):
    grid, line = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), init_device_mesh("cpu", (4,))
    layouts = [
        (grid, [Replicate()] * 2),
        (grid, [Shard(0), Shard(1)]),
        (grid["tp"], [Shard(0)]),
        (line, [Shard(0)]),
    ]
    weights = [nn.Parameter(distribute_tensor(torch.ones(3, 2), *layout)) for layout in layouts]
    weights.append(nn.Parameter(torch.ones(2)))  # on ``line``, rank 3's shard is empty
    optimizer = torch.optim.AdamW([{"params": [w]} for w in weights], lr=0.25, weight_decay=0, fused=fused)
    scaler = gk.SyncedGradScaler("cpu", 64)
    for spoiled in [*weights, None]:
        scale = scaler.scale(torch.ones(())).item()
        for weight in weights:
            weight.grad = torch.full_like(weight, scale)
            if weight is spoiled and dist.get_rank() == 2:
                local(weight.grad).fill_(math.nan)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            scaler.step(optimizer)
            scaler.update()
        assert spy.call_count == 1
    moments = [optimizer.state[weight]["exp_avg"] for weight in weights]
    return scaler.get_scale(), *(torch.cat([local(t).detach().flatten() for t in ts]) for ts in (weights, moments))


@pytest.mark.parametrize("fused", [False, True])
def test_mixed_meshes_beside_a_plain_parameter(four_ranks, fused):
    for scale, weights, moments in four_ranks.run(mixed_meshes, fused):
        assert scale == 2
        assert weights.tolist() == pytest.approx([0.75] * len(weights))
        assert moments.tolist() == pytest.approx([0.1] * len(moments))


def two_groups():
    group, _ = dist.new_subgroups(2)
    scaler, weight = gk.SyncedGradScaler("cpu", 8, process_group=group), nn.Parameter(torch.ones(1))
    scaler.scale(weight.sum() * (math.inf if dist.get_rank() == 3 else 1)).backward()
    scaler.step(torch.optim.SGD([weight]))
    scaler.update()
    return scaler.get_scale()


def test_only_the_process_group_agrees(four_ranks):
    assert four_ranks.run(two_groups) == [8, 8, 4, 4]


def stuck_on_one_rank():
    scaler, weight = gk.SyncedGradScaler("cpu", 2, patience=2), nn.Parameter(torch.ones(1))
    optimizer, steps = torch.optim.SGD([weight]), []
    with pytest.raises(RuntimeError, match="weights are intact"):
        for step in range(9):
            steps.append(step)
            scaler.scale(weight.sum() * (math.nan if dist.get_rank() else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    return steps[-1], weight.item()


def test_all_ranks_raise_together_at_the_floor(two_ranks):
    assert two_ranks.run(stuck_on_one_rank) == [(2, 1)] * 2


class Spoiled(Slope):
    """On rank 1, the second batch makes the gradient of ``b`` overflow."""

    def loss(self, batch):
        bad = self.global_rank == 1 and self.trainer.fit_loop.batch_idx == 1
        return super().loss(batch) + self.b.float().sum() * (math.inf if bad else 0)


class Unsynced(Spoiled, Manual):
    def __init__(self):
        super().__init__(None)

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            with optimizer.toggle_model(sync_grad=False):
                self.manual_backward(self.loss(batch))
            optimizer.step()


def under_ddp(plugin, layout):
    model, callbacks = Unsynced() if layout == "no_sync" else Spoiled(), []
    if layout == "ignored":
        model._ddp_params_and_buffers_to_ignore = ["b", ".b"]
    elif layout == "named":
        callbacks = [gk.GradClip(100, rank_local="b")]
    elif layout == "unfrozen":
        model.b.requires_grad_(False)
        model.on_train_start = partial(model.b.requires_grad_, True)
    trainer = make_trainer(*callbacks, plugins=plugin(), **on_ranks("ddp"))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        trainer.fit(model, iter(slopes(3)))
    flags = sum(dist.ReduceOp.MAX in call.args[1:] for call in spy.call_args_list)
    return flags, trainer.precision_plugin.scaler.get_scale(), model.b.isfinite().all().item()


@pytest.mark.parametrize("plugin", [mixed, partial(masters, "16-true")], ids=["mixed", "masters"])
@pytest.mark.parametrize(
    "layout, collectives", [("plain", 0), ("ignored", 3), ("named", 3), ("unfrozen", 3), ("no_sync", 6)]
)
def test_ddp_has_a_collective_only_where_gradients_may_differ(two_ranks, plugin, layout, collectives):
    assert two_ranks.run(under_ddp, plugin, layout) == [(collectives, 32, True)] * 2


linear_adam = partial(torch.optim.AdamW, lr=0.1, eps=1)  # with this eps, a wrong scale or norm shows


class Sharded(Net):
    """In the second batch, one entry of rank 1's shard overflows."""

    def configure_model(self):
        if type(self.trainer.strategy).__name__ == "ModelParallelStrategy":
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_after_backward(self):
        if self.global_rank == self.trainer.world_size - 1 and self.trainer.global_step == 1:
            shards = [local(p.grad) for p in self.parameters() if p.grad is not None]
            shards[-1].view(-1)[0] = math.inf


def sharded(strategy, fused):
    plugin = mixed() if strategy == "model_parallel" else gk.SyncedFSDPPrecision(scaler=mixed().scaler)
    model = Sharded(partial(linear_adam, fused=fused))
    options = {"data_parallel_size": 2, "tensor_parallel_size": 1} if strategy == "model_parallel" else {}
    trainer = make_trainer(plugins=plugin, gradient_clip_val=0.5, **on_ranks(strategy, **options))
    trainer.fit(model, iter(slopes(4)))
    if strategy == "model_parallel":
        weights = {key: value.full_tensor() for key, value in model.state_dict().items()}
    else:
        weights = trainer.model.state_dict()
    return plugin.scaler.get_scale(), weights


@pytest.mark.parametrize(
    "strategy, fused",
    [("model_parallel", False), ("model_parallel", True), ("fsdp1", False), ("fsdp1", True)],
)
def test_sharded_strategies_equal_one_process(two_ranks, strategy, fused):
    reference = Sharded(linear_adam)
    make_trainer(plugins=fp16_plugin(init_scale=64), gradient_clip_val=0.5).fit(reference, iter(slopes(4)))
    (first_scale, first), (second_scale, second) = two_ranks.run(sharded, strategy, fused)
    assert first_scale == second_scale == 32
    assert_equal(first, second)
    # FSDP1 also rounds the LayerNorm to fp16.
    torch.testing.assert_close(first, reference.state_dict(), rtol=0, atol=2e-4 if strategy == "fsdp1" else 1e-6)
