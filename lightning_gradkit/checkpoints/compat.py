"""The private parts of Lightning and torch that saving uses, each with its reason."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from torch.utils.data import _utils as loader_utils

from ..core.requirements import require
from ..engine.compat import is_spawned
from ..engine.framework import pl
from ..engine.patches import shadow, wrap

_FEATURE = "StepCheckpoint"
_EXIT_CODE_OF_SIGTERM = 143
LAST_PLACEHOLDER = __file__  # any file that exists keeps Lightning from saying that there is no last checkpoint


def require_lightning(callback: Any, trainer: pl.Trainer) -> None:
    require(_FEATURE, callback, "_last_global_step_saved", "_last_checkpoint_saved")
    require(_FEATURE, pl.callbacks.ModelCheckpoint, "_find_last_checkpoints", "_ModelCheckpoint__resolve_ckpt_dir")
    require(
        _FEATURE,
        trainer,
        "_accelerator_connector.cluster_environment",
        "_checkpoint_connector.resume_start",
        "_signal_connector.register_signal_handlers",
        "_signal_connector.received_sigterm",
        "_signal_connector._original_handlers",
        "_signal_connector._get_current_signal_handlers",
    )
    require(_FEATURE, loader_utils.signal_handling, "_set_worker_signal_handlers", "_error_if_any_worker_fails")


def checkpoint_directory(callback: Any, trainer: pl.Trainer) -> str:
    """The default of ``dirpath``. ``ModelCheckpoint.setup`` would also look into it, and warn if it is not empty."""
    return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def note_checkpoint(callback: Any, trainer: pl.Trainer, path: str) -> None:
    """The bookkeeping of ``ModelCheckpoint._save_checkpoint``, from which ``LitLogger`` learns what to upload."""
    callback._last_global_step_saved = trainer.global_step
    callback._last_checkpoint_saved = path


def choose_checkpoint(undo: ExitStack, trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Have the run start from ``choose(path)``. Lightning resolves ``ckpt_path`` before the ranks are connected."""
    choices = [choose]  # once: the Tuner restores its own file through this method

    def resume_start(original: Callable, path: Any = None, *args: Any, **kwargs: Any) -> None:
        original(choices.pop()(path) if choices else path, *args, **kwargs)

    wrap(undo, trainer._checkpoint_connector, "resume_start", resume_start)


def lightnings_last_files(trainer: Any) -> Iterator[tuple[str, str]]:
    """The folders and name patterns in which Lightning seeks "last". Its own search takes an outage for "none"."""
    for each in trainer.callbacks:
        if isinstance(each, pl.callbacks.OnExceptionCheckpoint):
            yield str(each.dirpath), re.escape(os.path.basename(each.ckpt_path))
        elif isinstance(each, pl.callbacks.ModelCheckpoint) and each.dirpath:
            yield str(each.dirpath), rf"{re.escape(each.CHECKPOINT_NAME_LAST)}.*{re.escape(each.FILE_EXTENSION)}"


def may_stand_for_last(trainer: pl.Trainer, path: Any) -> bool:
    """Whether Lightning's answer to "last" may be this: the newest of its own files and of ``LAST_PLACEHOLDER``."""
    if path is None:
        return not os.path.exists(LAST_PLACEHOLDER)  # as in a package that is imported from an archive
    patterns = (pattern for _, pattern in lightnings_last_files(trainer))
    return path == LAST_PLACEHOLDER or any(re.fullmatch(each, os.path.basename(path)) for each in patterns)


def meet_at_batch_start(trainer: Any) -> None:
    """For a rank whose loader has failed before Lightning's SIGTERM broadcast at the batch's start."""
    if trainer.world_size > 1 and ranks_meet_at_every_batch(trainer):
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor()


def ranks_meet_at_every_batch(trainer: Any) -> bool:
    """Newer Lightning starts each batch with a broadcast, so all ranks must have the same batches."""
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def cluster_environment(trainer: Any) -> Any:
    """A strategy for one device does not hold it."""
    return trainer._accelerator_connector.cluster_environment


def replace_signal_registration(undo: ExitStack, trainer: Any, register: Callable[[], dict[int, Any]]) -> None:
    """Lightning has no switch for its handlers. It restores those that ``register`` returns."""
    connector = trainer._signal_connector

    def register_signal_handlers() -> None:
        connector.received_sigterm = False
        connector._original_handlers = {**connector._get_current_signal_handlers(), **register()}

    shadow(undo, connector, "register_signal_handlers", register_signal_handlers)


def extend_worker_start(undo: ExitStack, then: Callable[[], None]) -> None:
    """Run ``then`` in every loader worker that is forked, without touching the user's loaders."""

    def set_handlers(original: Callable[[], None]) -> None:
        original()
        then()

    wrap(undo, loader_utils.signal_handling, "_set_worker_signal_handlers", set_handlers)


def put_off_workers_termination(undo: ExitStack) -> None:
    """torch raises a worker's death from a signal handler, even inside an update. The next fetch raises it too."""

    def raise_unless_terminated(original: Callable[[], None]) -> None:
        try:
            original()
        except RuntimeError as error:
            if f"killed by signal: {signal.strsignal(signal.SIGTERM)}" not in str(error):
                raise

    wrap(undo, loader_utils.signal_handling, "_error_if_any_worker_fails", raise_unless_terminated)


def has_launched_ranks(trainer: pl.Trainer) -> bool:
    """Whether this rank has started the others of its node, as under plain ``strategy="ddp"``."""
    return bool(getattr(trainer.strategy.launcher, "procs", None)) and not is_spawned(trainer)


def termination(trainer: Any, is_watched: bool = False) -> SystemExit:
    """What Lightning raises after a SIGTERM, with ``trainer.received_sigterm`` set as it would be.

    A rank ``is_watched`` if another has launched it. That one gives the job's exit code, and Lightning would kill it
    in the middle of its clean-up if a child ended with anything but 0.
    """
    trainer._signal_connector.received_sigterm = True
    exception = pl.utilities.exceptions.SIGTERMException()  # newer Lightning takes no argument
    exception.code = 0 if is_watched else _EXIT_CODE_OF_SIGTERM
    return exception


def writes_shards(trainer: pl.Trainer) -> bool:
    """Whether the strategy saves through ``torch.distributed.checkpoint``. It keeps that choice private."""
    strategy: Any = trainer.strategy
    if isinstance(strategy, pl.strategies.FSDPStrategy):
        require(_FEATURE, strategy, "_state_dict_type")
        return strategy._state_dict_type == "sharded"
    if isinstance(strategy, pl.strategies.ModelParallelStrategy):
        require(_FEATURE, strategy, "_save_distributed_checkpoint")
        return bool(strategy._save_distributed_checkpoint)
    return False


def replace_shard_writer(undo: ExitStack, trainer: pl.Trainer, write: Callable) -> None:
    """These strategies do not use the checkpoint plugin."""
    name = "fsdp" if isinstance(trainer.strategy, pl.strategies.FSDPStrategy) else "model_parallel"
    module = import_module(f"{pl.__name__}.strategies.{name}")
    require(_FEATURE, module, "_distributed_checkpoint_save")
    shadow(undo, module, "_distributed_checkpoint_save", write)
