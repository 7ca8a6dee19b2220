"""Mixed precision with one loss scale on all ranks, for FSDPStrategy."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer

from ..core.functional import clip_grad_norm_
from ..engine.framework import pl
from .mixed import AutocastPrecision


class SyncedFSDPPrecision(AutocastPrecision, pl.plugins.FSDPPrecision):  # type: ignore[misc]
    """``SyncedMixedPrecision`` for ``FSDPStrategy``, which accepts only subclasses of ``FSDPPrecision``.

    The arguments and logged keys are those of ``SyncedMixedPrecision``.

    Example::

        Trainer(strategy="fsdp", plugins=[SyncedFSDPPrecision("16-mixed")])
    """

    stock_key = "FSDPPrecision"

    def __init__(
        self,
        precision: str = "16-mixed",
        device: str | torch.device | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.configure(precision, device, scaler)
        ours = self.scaler
        with warnings.catch_warnings():  # Lightning builds a CUDA scaler, which is dropped here
            warnings.filterwarnings("ignore", message=".*CUDA is not available")
            pl.plugins.FSDPPrecision.__init__(self, self.precision)  # type: ignore[arg-type]
        self.scaler = ours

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
