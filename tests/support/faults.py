"""Runs whose weights go bad, and a record of their state after every batch."""

import copy
from functools import partial

import lightning.pytorch as pl
import torch

from lightning_gradkit.core.compat import local_shard

adamw = partial(torch.optim.AdamW, lr=0.01)


class Ruin(pl.Callback):
    """Damages the weights after the given steps. It goes last in the list."""

    def __init__(self, *steps, factor=100.0, rank=None):
        self.steps, self.factor, self.rank = steps, factor, rank

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx in self.steps and self.rank in (None, trainer.global_rank):
            for parameter in module.parameters():
                local_shard(parameter.data).mul_(self.factor)


class RateJump(pl.Callback):
    """A rate 100 times as high from ``step`` on."""

    def __init__(self, rank=None, step=38):
        self.rank = rank
        self.step = step

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == self.step and self.rank in (None, trainer.global_rank):
            trainer.optimizers[0].param_groups[0]["lr"] *= 100


class States(pl.Callback):
    """Copies of this rank's training state, by batch index."""

    def __init__(self):
        self.after = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        plugin = trainer.precision_plugin.state_dict()
        self.after[batch_idx] = copy.deepcopy(
            {
                "weights": [local_shard(tensor.data) for tensor in (*module.parameters(), *module.buffers())],
                "moments": [
                    [{key: local_shard(value) for key, value in state.items()} for state in each.state.values()]
                    for each in (getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers)
                ],
                "plugin": {key: plugin[key] for key in ("masters", "scale", "_growth_tracker") if key in plugin},
            }
        )

    def assert_returned(self, incidents, accumulate=1):
        """The state right after the only rollback is, bit for bit, that of the step which it names."""
        (rollback,) = [incident for incident in incidents if incident.kind == "rollback"]
        earlier = self.after[rollback.details["to_step"] * accumulate - 1]
        torch.testing.assert_close(self.after[rollback.batch_idx], earlier, rtol=0, atol=0)
        return rollback
