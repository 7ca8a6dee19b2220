"""A learning rate that goes wrong for a while, as after a typo in a schedule."""

from collections.abc import Collection

import torch

from .model import ByteTransformer


class FaultyTransformer(ByteTransformer):
    """The demo's model, with its learning rate ``factor`` times too high on the given steps."""

    def __init__(self, steps: Collection[int] = (), factor: float = 100.0) -> None:
        super().__init__()
        self.steps = steps
        self.factor = factor

    def configure_optimizers(self) -> dict:  # type: ignore[override]
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.factor if step in self.steps else 1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
