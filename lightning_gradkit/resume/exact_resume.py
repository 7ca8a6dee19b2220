"""Resuming a run bit for bit, from a checkpoint taken anywhere."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from ..core import arguments
from ..engine.callback import KitCallback, check_state_version
from ..engine.framework import pl
from .random_streams import pack, unpack
from .recorder import FRESH, TRAINED, VALIDATED, Point, Recorder
from .replay import Replay


class ExactResume(KitCallback):
    """Make a resumed run see the same samples, and reach the same weights, as one that never stopped.

    Every checkpoint of the Trainer gains each rank's data position and random state. The callback must be
    present both when the checkpoint is saved and when it is loaded, and it changes nothing in a run that
    does not stop. Where a resume cannot be exact, it warns and says why.

    Args:
        fast_forward: How to pass over the used batches of an epoch. ``"auto"`` skips their indices, checks the
            last batch against the checkpoint, and loads them all only if it differs. ``"skip"`` never falls
            back to loading, and ``"load"`` never skips. Iterable datasets have no indices to skip.
        repeat_epoch_start: Call ``on_train_epoch_start`` again when resuming inside an epoch, so that what it
            sets up is there. Its effects on anything that the checkpoint holds are undone.

    Example::

        trainer = L.Trainer(callbacks=[gk.ExactResume(), ModelCheckpoint(every_n_train_steps=500)])
        trainer.fit(model, loader, ckpt_path="epoch=0-step=1500.ckpt")
    """

    def __init__(self, *, fast_forward: str = "auto", repeat_epoch_start: bool = True) -> None:
        super().__init__()
        self.fast_forward = arguments.choice("fast_forward", fast_forward, ("auto", "skip", "load"))
        self.repeat_epoch_start = arguments.flag("repeat_epoch_start", repeat_epoch_start)
        self._fit: tuple[Recorder, Replay, ExitStack] | None = None
        self._final: Point | None = None  # for a checkpoint that is saved after `fit`
        self._loaded: dict[str, Any] | None = None  # passed on until the run has moved

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_final": None, "_loaded": None}

    def prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.release(trainer, None)
        self._final = self._loaded = None
        undo = ExitStack()
        recorder = Recorder(trainer, undo)
        resumed = partial(self._resumed, trainer)
        self._fit = (
            recorder,
            Replay(recorder, undo, self.fast_forward, self.repeat_epoch_start, resumed),
            undo,
        )

    def release(self, trainer: pl.Trainer, exception: BaseException | None) -> None:
        if self._fit is not None:
            (recorder, _, undo), self._fit = self._fit, None
            self._final = recorder.frozen
            undo.close()

    def after_batch(self, trainer: pl.Trainer, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit[0].outputs = outputs

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None and self._fit[0].stage == TRAINED:
            self._fit[0].stage = VALIDATED

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not in `state_dict`, which anyone may call on one rank alone.
        if self._loaded is not None:
            checkpoint["callbacks"][self.state_key] = self._loaded
            return
        point = self._final if self._fit is None else self._fit[0].point()
        if point is None:
            return
        own = pack(apply_to_collection(point, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True)))
        ranks: list[Any] = [None] * trainer.world_size
        ranks[trainer.global_rank] = own
        if trainer.world_size > 1 and dist.is_initialized():
            dist.gather_object(own, ranks if trainer.is_global_zero else None, dst=0)
        checkpoint["callbacks"][self.state_key] = {"version": self.state_version, "ranks": ranks}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._final = self._loaded = None
        if self._fit is None:
            return
        recorder, replay, _ = self._fit
        state = checkpoint["callbacks"].get(self.state_key)
        if state is None:
            if checkpoint.get("global_step") and trainer.is_global_zero:
                self._resumed(trainer, ["the checkpoint was saved without ExactResume"])
            return
        check_state_version(type(self).__name__, state, self.state_version)
        saved = {rank: point for rank, point in enumerate(state["ranks"]) if point is not None}
        point = unpack(saved.get(trainer.global_rank, next(iter(saved.values()))))
        if point["stage"] == FRESH:
            recorder.stage = FRESH
        else:
            self._loaded = state
            replay.begin(point, own=trainer.global_rank in saved)

    def _resumed(self, trainer: pl.Trainer, problems: list[str]) -> None:
        self._loaded = None
        if problems:
            message = f"This resume is not exact: {'; '.join(dict.fromkeys(problems))}."
            warnings.warn(message, UserWarning, stacklevel=2)
            self.report(trainer, "inexact_resume", message, local=True)
