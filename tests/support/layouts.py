"""The ways to spread the regression task over ranks. Everything here runs inside a rank."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.models import Regression, flat_weights
from tests.support.ranks import on_ranks
from tests.support.versions import MixedPrecisionPolicy, fully_shard

ON_TWO = ["ddp", "fsdp1", "fsdp1_no_shard", "fsdp2", "fsdp2_beside_plain", "tensor_parallel"]
ON_FOUR = ["2x2", "two_meshes_beside_plain", "hsdp"]


class Spread(Regression):
    def __init__(self, layout, *args, compute_dtype=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.layout, self.compute_dtype, self.is_spread = layout, compute_dtype, False
        self.data_ranks = {"tensor_parallel": 1, "2x2": 2, "two_meshes_beside_plain": 1}.get(
            layout, dist.get_world_size()
        )
        if layout == "fsdp2_beside_plain":  # nothing would average the plain layer's gradients
            self.data_ranks = 1

    def options(self):
        return {"use_distributed_sampler": False, **self._strategy()}

    def _strategy(self):
        if self.layout == "ddp":
            return on_ranks("ddp")
        if self.layout.startswith("fsdp1"):
            sharding = ShardingStrategy.NO_SHARD if "no_shard" in self.layout else ShardingStrategy.FULL_SHARD
            return on_ranks("fsdp1", auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), sharding_strategy=sharding)
        split = 2 if self.layout in ("tensor_parallel", *ON_FOUR) else 1
        return on_ranks("model_parallel", data_parallel_size=dist.get_world_size() // split, tensor_parallel_size=split)

    def configure_model(self):
        if self.is_spread or self.layout == "ddp" or self.layout.startswith("fsdp1"):
            return
        self.is_spread = True
        data, policy = self.device_mesh["data_parallel"], MixedPrecisionPolicy(self.compute_dtype)
        if self.layout in ("tensor_parallel", "2x2", "two_meshes_beside_plain"):
            parallelize_module(
                self.net, self.device_mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
            )
        if self.layout in ("fsdp2_beside_plain", "two_meshes_beside_plain"):
            fully_shard(self.net[0], mesh=data)
        elif self.layout != "tensor_parallel":
            for module in (self.net[0], self.net[2], self.net):
                fully_shard(module, mesh=self.device_mesh if self.layout == "hsdp" else data, mp_policy=policy)

    def share(self, batches):
        """This rank's part of each batch."""
        place = dist.get_rank() // (dist.get_world_size() // self.data_ranks)
        return [(x.chunk(self.data_ranks)[place], y.chunk(self.data_ranks)[place], weight) for x, y, weight in batches]

    def on_train_end(self):
        if self.layout.startswith("fsdp1"):
            with torch.distributed.fsdp.FullyShardedDataParallel.summon_full_params(self.trainer.model):
                self.final_weights = flat_weights(self)
        else:
            self.final_weights = flat_weights(self)
