"""Writing a checkpoint on any file system, so that it is either whole or not there, and replaces nothing of worth."""

import inspect
import io
import itertools
import os
import pickle
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from ..core.names import short_list
from ..core.warning import warn
from ..storage import checkpoint_archive, paths
from ..storage.outages import is_outage, tolerate_outage, warn_of_outage
from ..storage.secrets import describe_error, without_login
from .collectives import gather_numbers, on_any_rank
from .compat import is_sharded
from .coordinator import report, status_of
from .framework import pl, warn_on_rank_zero
from .patches import shadow, wrap

Checkpoint = dict[str, Any]

PARTIAL = ".partial"
_WRITTEN, _OUTAGE, _INCURABLE = range(3)  # how a write went on one rank
_RANDOM_VERSIONS = 10**9


def save(trainer: pl.Trainer, path: str) -> str | None:
    """Save a full checkpoint under a free name, on all ranks together. Returns its path, or None after an outage."""
    write = Write(trainer, free_path(trainer, path, lambda each: paths.info(each) is None))
    write.begin()
    write.finish()
    return write.path if write.conclude() else None


def free_path(trainer: pl.Trainer, path: str, is_free: Callable[[str], bool]) -> str:
    """``path``, or it with ``-v1``, ``-v2`` and so on, as rank 0 finds. For all ranks together."""
    base, mark, query = path.partition("?") if paths.is_url(path) else (path, "", "")
    stem, extension = os.path.splitext(base)

    def named(version: int) -> str:
        return f"{stem}-v{version}{extension}{mark}{query}" if version else path

    version = _RANDOM_VERSIONS + secrets.randbelow(_RANDOM_VERSIONS)  # for a storage that cannot tell what it holds
    if trainer.is_global_zero:
        with tolerate_outage(f"Looking for {path}"):
            version = next(each for each in itertools.count() if is_free(named(each)))
    return named(int(gather_numbers(trainer, [version])[0][0]))


def refuse_url_without_plugin(trainer: pl.Trainer, location: str) -> None:
    """These strategies write by themselves, and would make a local folder named ``s3:``."""
    if paths.is_url(location) and is_sharded(trainer):
        raise ValueError(
            f"{type(trainer.strategy).__name__} cannot save to a URL such as {without_login(location)}. "
            "Give a dirpath on a disk that all ranks share."
        )


def writing_plugin(trainer: pl.Trainer) -> Any:
    """The checkpoint plugin, without Lightning's asynchronous wrapper, which would not say when a file is there."""
    plugin: Any = trainer.strategy.checkpoint_io
    return plugin.checkpoint_io if type(plugin) is pl.plugins.AsyncCheckpointIO else plugin


def has_own_plugin(trainer: pl.Trainer) -> bool:
    """The user's plugin may write in any format, and finish later or elsewhere."""
    return type(writing_plugin(trainer)) is not pl.plugins.TorchCheckpointIO


class Write:
    """One checkpoint on its way to ``path``.

    ``begin`` and ``conclude`` are for all ranks together. ``finish`` comes between them, and may run in a thread.
    Without an ``earlier`` write that succeeded, it also checks that the checkpoint opens, and tries to rename.
    """

    def __init__(self, trainer: pl.Trainer, path: str, earlier: "Write | None" = None) -> None:
        self.trainer = trainer
        self.path = path
        self.has_failed = False  # on this rank, or on any before ``begin`` returned
        self._error: BaseException | None = None
        self._outcome = _WRITTEN
        self._is_first = earlier is None
        # Only rank 0 finds out. The strategies that write on every rank take its path.
        self._can_rename: bool = earlier is None or earlier._can_rename
        self._plugin_save = writing_plugin(trainer).save_checkpoint
        self._is_stock = not has_own_plugin(trainer)
        self._draft = path  # a bucket shows a file only once it is whole
        if self._is_stock and self._can_rename and not paths.is_url(path):
            is_in_use = os.path.isfile(path + PARTIAL)  # perhaps by another job
            self._draft = f"{path}.{secrets.token_hex(4)}{PARTIAL}" if is_in_use else path + PARTIAL

    def begin(self, edit: Callable[[Checkpoint], None] | None = None, store: Callable[..., None] | None = None) -> None:
        """Collect the checkpoint. ``edit`` sees it after all hooks, and ``store`` stands in for the plugin."""
        strategy = self.trainer.strategy

        def edit_and_save(save_checkpoint: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
            if edit is not None:
                edit(checkpoint)
            if self._is_first:
                _warn_of_compiled_names(self.trainer, checkpoint)
            # Here, and not round the Trainer's method, so that a rank which fails still reaches the barrier there.
            with self.keeping_errors(dict(checkpoint)):
                save_checkpoint(checkpoint, *args, **kwargs)

        try:
            with ExitStack() as undo:
                shadow(undo, strategy.checkpoint_io, "save_checkpoint", store or self.store)
                wrap(undo, strategy, "save_checkpoint", edit_and_save)
                self.trainer.save_checkpoint(self._draft, weights_only=False)
        except BaseException:
            self._discard()
            raise
        self.has_failed = on_any_rank(self.trainer, self.has_failed)

    def store(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None, *, in_thread: bool = False) -> None:
        filesystem, draft = paths.open_filesystem(self._draft)
        if self._is_stock:
            filesystem.makedirs(os.path.dirname(draft), exist_ok=True)
        if not self._is_stock or _suits_lightnings_writer(filesystem, draft, in_thread):
            self._plugin_save(checkpoint, path, storage_options=storage_options)
        elif isinstance(filesystem, LocalFileSystem):
            with open(draft, "wb") as file:
                torch.save(checkpoint, file)
        else:
            content = io.BytesIO()
            torch.save(checkpoint, content)
            filesystem.pipe_file(draft, content.getvalue())

    @contextmanager
    def keeping_errors(self, checkpoint: Checkpoint | None = None) -> Iterator[None]:
        """Keep the first error for ``conclude``, where all ranks learn of it."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # noqa: BLE001 - `conclude` reports it or raises it
            self.has_failed = True
            if self._error is None:
                self._error = error
                is_curable = is_outage(error) and not _fails_without_a_disk(checkpoint, error)
                self._outcome = _OUTAGE if is_curable else _INCURABLE

    def finish(self, is_free: Callable[[str], bool] = lambda path: True) -> None:
        """Give the checkpoint its name if that is still free, or remove what there is of it."""
        if self.trainer.is_global_zero and self._is_stock and not self.has_failed:
            with self.keeping_errors():
                self._publish(is_free)
        if self.has_failed:
            self._discard()

    def _publish(self, is_free: Callable[[str], bool]) -> None:
        if _is_missing(self._draft):  # Lightning swallows a PermissionError
            raise PermissionError(f"Nothing was written to {self._draft}.")
        if self._draft != self.path:
            if not is_free(self.path):
                raise FileExistsError("Another run has taken this name meanwhile. Give each run a dirpath of its own.")
            if os.path.isfile(self._draft):
                _flush_to_disk(self._draft)
            if os.path.isdir(self.path):
                shutil.rmtree(self.path)
            self._can_rename = paths.move_into_place(self._draft, self.path)
        if self._is_first and not _reads_back(self.path):
            raise OSError("The storage does not hold what was written.")

    def _discard(self) -> None:
        """Remove the draft, and the file under the final name unless it is whole."""
        for location in dict.fromkeys((self._draft, self.path)) if self.trainer.is_global_zero else ():
            with tolerate_outage(f"Removing {location}"), suppress(FileNotFoundError, NotADirectoryError):
                if location != self.path or checkpoint_archive.outline(location, not self._is_stock) is None:
                    filesystem, path = paths.open_filesystem(location)
                    filesystem.rm(path, recursive=True)

    def conclude(self) -> bool:
        """Whether the checkpoint is there. An outage is reported, and any other error is raised on all ranks."""
        outcomes = [outcome for (outcome,) in gather_numbers(self.trainer, [self._outcome])]
        if self._error is not None and self._outcome == _INCURABLE:
            raise self._error
        if _INCURABLE in outcomes:
            rank = outcomes.index(_INCURABLE)
            raise RuntimeError(f"{without_login(self.path)} cannot be written. See the error of rank {rank}.")
        status_of(self.trainer).unsaved = _OUTAGE in outcomes
        if _OUTAGE in outcomes:
            self.report_failure(outcomes.index(_OUTAGE))
        return _OUTAGE not in outcomes

    def report_failure(self, rank: int | None = None) -> None:
        """A warning on the rank that met the error, and an incident on rank 0."""
        path = without_login(self.path)
        cause = "See the warning of the rank that failed."
        if self._error is not None:
            warn_of_outage(f"Saving {path}", self._error)
            cause = describe_error(self._error)
        report(self.trainer, "save_failed", f"{path} could not be saved. {cause}", rank=rank, quiet=True, path=path)


def _is_missing(location: str) -> bool:
    with tolerate_outage(f"Looking for {location}"):  # a job may be allowed to write, but not to read
        return paths.info(location) is None
    return False


def _reads_back(location: str) -> bool:
    """False only if it is known to be damaged. Whether a resume could load it, a warning tells."""
    with tolerate_outage(f"Reading {location} back"):
        if (outline := checkpoint_archive.outline(location)) is None:
            return False
        if outline and (part := checkpoint_archive.last_written_part(location)):
            # A load that fails leaves its map_location behind, to whatever its thread unpickles later.
            with ThreadPoolExecutor(1) as thread:
                error = thread.submit(_load_without_values, part).exception()
            if isinstance(error, OSError):
                raise error
            if error is not None:
                _warn_of_load_error(without_login(location), error)
    return True


def _load_without_values(location: str) -> None:
    """Tensors get address space, which is never read or written."""
    filesystem, path = paths.open_filesystem(location)
    with filesystem.open(path, "rb") as file:
        if torch.__version__ < "2.7":  # its ``skip_data`` does not serve loading
            torch.load(file, map_location="meta", weights_only=True)
            return
        with torch.serialization.skip_data():
            torch.load(file, map_location="cpu", weights_only=True)


def loads_weights_only() -> bool:
    """Whether a resume does so by default. Older Lightning has no such argument, and loads anything."""
    is_forced_off = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "0").lower() in ("1", "y", "yes", "true")
    has_argument = "weights_only" in inspect.signature(pl.Trainer.fit).parameters
    return has_argument and torch.__version__ >= "2.6" and not is_forced_off


def _warn_of_load_error(path: str, error: BaseException) -> None:
    if not isinstance(error, pickle.UnpicklingError):
        warn(f"{path} was written, but a resume will fail to load it. {describe_error(error)}")
    elif loads_weights_only():
        held = re.search(r"GLOBAL (\S+)", str(error))
        warn(
            f"{path} holds {held[1] if held else 'objects'}, which Lightning does not load by default. Store plain "
            "values instead, or resume with weights_only=False."
        )


def _warn_of_compiled_names(trainer: pl.Trainer, checkpoint: Checkpoint) -> None:
    """This strategy saves without ``_orig_mod`` in the names, and then loads with it."""
    if not isinstance(trainer.strategy, pl.strategies.ModelParallelStrategy):
        return
    names = [name for name, _ in trainer.lightning_module.named_parameters() if "_orig_mod" in name]
    if lost := [name for name in names if name not in checkpoint.get("state_dict", names)]:
        warn_on_rank_zero(
            f"Lightning will fail to load this run's checkpoints: they lack {short_list(lost, 2)}. Compile with "
            "`module.compile()` in place of `torch.compile(module)`, which also makes these checkpoints load."
        )


def _flush_to_disk(path: str) -> None:
    """Or a power cut could leave the new name on an empty file."""
    try:
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
    except OSError as error:
        if not paths.is_unsupported(error):
            raise


def _suits_lightnings_writer(filesystem: AbstractFileSystem, path: str, in_thread: bool) -> bool:
    """It writes into memory first, and then in an fsspec transaction, by way of the temporary folder."""
    if not isinstance(filesystem, LocalFileSystem):
        return not filesystem.async_impl  # all threads share such a bucket's transaction, and would end each other's
    if in_thread:  # filling that memory holds the interpreter, and so the training thread
        return False
    if "::" in path:  # it would write to the part before that
        return False
    # On another disk the file may not fit, is written twice, and with older fsspec stays if the second write fails.
    return os.stat(tempfile.gettempdir()).st_dev == os.stat(os.path.dirname(path)).st_dev


def _fails_without_a_disk(checkpoint: Checkpoint | None, error: BaseException) -> bool:
    """torch raises RuntimeError both for a full disk and for a value that it cannot save. A dry run tells which."""
    if checkpoint is None or isinstance(error, OSError):
        return False
    try:
        with open(os.devnull, "wb") as nowhere:
            torch.save(checkpoint, nowhere)
    except Exception as again:  # noqa: BLE001 - only compared
        return type(again) is type(error)
    return False
