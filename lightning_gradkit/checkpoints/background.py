"""Writing a checkpoint from a copy in host memory, while training goes on."""

import io
import pickle
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..core.nested import map_leaves
from ..engine.checkpoint_files import Checkpoint, Write
from ..engine.collectives import OwnGroup
from ..engine.framework import pl
from . import compat


class Background:
    """One thread, for one save at a time.

    Lightning's AsyncCheckpointIO would clone a single file on the device, queue without a limit, and not say when it
    is there. Shards are written by torch's ``async_save``.
    """

    def __init__(self, trainer: pl.Trainer, undo: ExitStack) -> None:
        self._trainer = trainer
        self._buffers: list[Tensor] = []
        self._shard_group = OwnGroup(trainer, undo) if compat.writes_shards(trainer) else None
        self._thread = undo.enter_context(ThreadPoolExecutor(1, thread_name_prefix="gradkit-checkpoint"))

    def start(self, write: Write, edit: Callable[[Checkpoint], None], finish: Callable[[], None]) -> Future:
        """Begin ``write``, and leave all that needs the disk to the thread, which ends with ``finish``."""
        put_off: list[Callable[[], None]] = []

        def store_later(checkpoint: Checkpoint, *args: Any, **kwargs: Any) -> None:
            put_off.append(partial(store_copy, copy_to_host(checkpoint, self._buffers), *args, **kwargs))

        def store_copy(assemble: Callable[[], Checkpoint], *args: Any, **kwargs: Any) -> None:
            checkpoint = assemble()
            with write.keeping_errors(checkpoint):
                write.store(checkpoint, *args, in_thread=True, **kwargs)

        def store_shards_later(state: dict[str, Any], path: Path) -> None:
            assert self._shard_group is not None
            put_off.append(_save_shards(state, path, self._shard_group.group).result)

        def in_the_thread() -> None:
            for work in put_off:
                with write.keeping_errors():
                    work()
            finish()

        with ExitStack() as undo:
            if self._shard_group is not None and self._shard_group.group is not None:
                compat.replace_shard_writer(undo, self._trainer, store_shards_later)
            write.begin(edit, store_later)
        return self._thread.submit(in_the_thread)


def _save_shards(state: dict[str, Any], path: Path, group: Any) -> Any:
    from torch.distributed.checkpoint import FileSystemWriter, async_save, staging

    # With copy-ahead, the writing thread would wait for a stream of its own device, which is GPU 0 on every rank.
    writer = FileSystemWriter(path, per_thread_copy_ahead=0)
    if hasattr(staging, "DefaultStager"):
        stager = staging.DefaultStager(staging.StagingOptions(False, False, False, False))  # a plain, blocking copy
        return async_save(state, storage_writer=writer, process_group=group, async_stager=stager)
    # Older torch copies only what is on a device. An optimizer's step counts, or offloaded shards, would stay live.
    return async_save(map_leaves(_copy_unless_on_device, state), storage_writer=writer, process_group=group)


def _copy_unless_on_device(value: Any) -> Any:
    return value if isinstance(value, Tensor) and value.device.type != "cpu" else deepcopy(value)


def copy_to_host(checkpoint: Checkpoint, buffers: list[Tensor]) -> Callable[[], Checkpoint]:
    """Copy by pickling, which finds what ``torch.save`` will: tensors inside any object, and shared storage.

    Returns a function that puts the copy together. It is valid until ``buffers`` are used for the next one.
    torch's stager keeps its buffers in this way only from release 2.9 on.
    """
    stream = io.BytesIO()
    pickler = _Splitter(stream, buffers)
    pickler.dump(checkpoint)
    for device in {device for device, _, _ in pickler.storages if device.type == "cuda"}:
        torch.cuda.current_stream(device).synchronize()
    del buffers[len(pickler.storages) :]
    return _Joiner(io.BytesIO(stream.getvalue()), pickler.set_aside).load


class _Splitter(pickle.Pickler):
    """Pickles all but the tensors' memory, which it copies into buffers."""

    def __init__(self, stream: io.BytesIO, buffers: list[Tensor]) -> None:
        super().__init__(stream)
        self._buffers = buffers
        self.set_aside: list[Any] = []
        # By device, address and size: the source, held so that its address is not used again, and the copy.
        self.storages: dict[tuple[torch.device, int, int], tuple[Tensor, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, FunctionType):  # whether it can be saved is for the plugin to say
            self.set_aside.append(value)
        elif type(value) is Tensor and _is_plain(value):
            self.set_aside.append(self._copy(value))
        else:
            return None
        return len(self.set_aside) - 1

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.device.type not in ("cpu", "cuda"):  # not every device hands out its raw memory
            return tensor.detach().to("cpu").requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        key = (tensor.device, storage.data_ptr(), storage.nbytes())
        if key not in self.storages:
            source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self.storages[key] = (source, self._next_buffer(source).copy_(source, non_blocking=source.is_cuda))
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        view.set_(self.storages[key][1].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        return view.requires_grad_(tensor.requires_grad)

    def _next_buffer(self, source: Tensor) -> Tensor:
        position = len(self.storages)
        if position == len(self._buffers) or len(self._buffers[position]) != len(source):
            buffer = torch.empty(len(source), dtype=torch.uint8, device="cpu", pin_memory=source.is_cuda)
            self._buffers[position : position + 1] = [buffer]
        return self._buffers[position]


class _Joiner(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, set_aside: list[Any]) -> None:
        super().__init__(stream)
        self._set_aside = set_aside

    def persistent_load(self, position: Any) -> Any:
        return self._set_aside[position]


def _is_plain(tensor: Tensor) -> bool:
    """The others pickle themselves: parameters, sparse tensors and wrappers by way of plain ones."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and tensor.numel() > 0 and not is_special and not vars(tensor)
