"""Running the user's ``training_step`` once more, so that the fit cannot tell."""

import builtins
import copy
import io
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.compat import reshard
from ..core.host_copy import capture, restore, stored_bytes
from ..core.sample import has_numbers
from . import compat
from .coordinator import callbacks_of, coordinator_of, status_of
from .framework import pl
from .kept_state import CannotRepeat, Stopped, signals_held, state_kept
from .patches import shadow, wrap

_MOST_WRITTEN_BYTES = 2**30


@contextmanager
def second_run(
    trainer: pl.Trainer, *, on_all_ranks: bool = False, watch: TorchDispatchMode | None = None
) -> Iterator[None]:
    """Undo all that the block does to the module, the optimizers, the user's callbacks and the random streams.

    Use it between two batches. Inside, nothing is logged, printed, saved, compiled or stepped, and trainable parameters
    are stand-ins with the same memory, no gradient and no hooks. An error inside becomes ``CannotRepeat``.

    Args:
        on_all_ranks: All ranks run the block, so it may make collectives. Only then can a sharded model run, and
            only without gradients.
        watch: A mode that is to see the block's operations.
    """
    module = trainer.lightning_module
    is_sharded = compat.is_sharded(trainer)
    if is_sharded and not on_all_ranks:
        raise CannotRepeat("the model is sharded")
    root = trainer.strategy.model or module
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    owners = [trainer.datamodule, compat.active_scaler(trainer), *callbacks_of(trainer, pl.Callback)]  # type: ignore[attr-defined]
    writes = _UndoWrites(on_all_ranks)
    reshard(root)
    kept = state_kept(trainer, *module.modules(), *trainer.optimizers, *schedulers, *owners)
    with signals_held(), kept as tensors:
        try:
            with ExitStack() as undo:
                _mute(undo, trainer)
                if is_sharded:  # FSDP writes into memory that it then frees, so its writes cannot be followed
                    plain = [each for each in tensors if type(each) is Tensor and has_numbers(each)]
                    undo.callback(restore, capture(plain), plain)
                    undo.callback(reshard, root)
                else:
                    _lend_parameters(module)
                    undo.push(writes.undo)
                    for mode in filter(None, (watch, writes)):
                        undo.enter_context(mode)
                yield
        except (Exception, SystemExit) as error:
            raise CannotRepeat(writes.refusal or f"it raised {type(error).__name__}: {error}") from error


def step_losses(trainer: pl.Trainer, batch: Any, batch_idx: int, *, backward: bool = False) -> list[Tensor]:
    """Inside ``second_run``: the loss of ``training_step``, or those that it gave to ``manual_backward``."""
    module = trainer.lightning_module
    takes = import_module(f"{pl.__name__}.utilities.signature_utils").is_param_in_hook_signature
    if takes(module.training_step, "dataloader_iter", explicit=True):
        raise Stopped("it fetches its own batches")
    shallow = batch if isinstance(batch, Tensor) else copy.copy(batch)  # copying a tensor would look like computing it
    own_batch = apply_to_collection(shallow, Tensor, _own_copy, allow_frozen=True)
    arguments = [own_batch, batch_idx] if takes(module.training_step, "batch_idx", min_args=2) else [own_batch]
    losses: list[Tensor] = []

    def take_loss(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        losses.append(loss)
        if backward and loss.requires_grad:
            loss.backward(*args, **kwargs)

    with ExitStack() as undo:
        shadow(undo, module, "manual_backward", take_loss)
        if compat.is_sharded(trainer):  # FSDP gathers the weights in its wrapper; DDP's would wait for a backward
            output = type(trainer.strategy).training_step(trainer.strategy, *arguments)  # past observers' patches
        else:
            with trainer.precision_plugin.train_step_context():
                output = module.training_step(*arguments)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if module.automatic_optimization and loss is not None:
        take_loss(loss)
    return losses


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _evaluate_only(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
    return None if closure is None else closure()


def _refuse_input(*args: Any) -> None:
    raise Stopped("it waits for input")


def _replace_in_this_thread(undo: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Another thread may be writing a checkpoint."""
    thread = threading.get_ident()

    def choose(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    wrap(undo, owner, name, choose)


def _mute(undo: ExitStack, trainer: pl.Trainer) -> None:
    module = trainer.lightning_module
    if hasattr(torch.compiler, "set_stance"):  # compiled code would be compiled again, and hides its operations
        undo.enter_context(torch.compiler.set_stance("force_eager"))
    elif (switch := compat.compiler_switch()) is not None:
        _replace_in_this_thread(undo, *switch, _do_nothing)
    undo.enter_context(redirect_stdout(io.StringIO()))
    # A step that meets a NaN may dump its batch or open a debugger, and has done so already.
    _replace_in_this_thread(undo, torch, "save", _do_nothing)
    _replace_in_this_thread(undo, builtins, "input", _refuse_input)
    shadow(undo, status_of(trainer), "in_second_run", True)
    shadow(undo, trainer, "should_stop", trainer.should_stop)
    undo.callback(setattr, trainer, "loggers", trainer.loggers)
    trainer.loggers = [pl.loggers.logger.DummyLogger() for _ in trainer.loggers]
    muted: list[tuple[Any, str]] = [(each, "log") for each in module.modules() if isinstance(each, pl.LightningModule)]
    muted += [(module, "print"), (module, "clip_gradients"), (module, "zero_grad"), (trainer, "save_checkpoint")]
    muted += [(config.scheduler, "step") for config in trainer.lr_scheduler_configs]
    if (coordinator := coordinator_of(trainer)) is not None:
        muted.append((coordinator.announcer, "report"))
    wrapped: Any = pl.LightningModule.optimizers(module)
    for optimizer in [*trainer.optimizers, *(wrapped if isinstance(wrapped, list) else [wrapped])]:
        shadow(undo, optimizer, "step", _evaluate_only)
        muted.append((optimizer, "zero_grad"))
    for owner, name in muted:
        wrap(undo, owner, name, _do_nothing)


def _lend_parameters(root: nn.Module) -> None:
    """A backward into stand-ins wakes neither DDP nor an optimizer that steps inside backward."""
    stand_ins: dict[int, nn.Parameter] = {}
    for module in root.modules():
        table = compat.parameter_table(module)
        for name, parameter in table.items() if isinstance(table, dict) else ():  # a scripted module has no dict
            if type(parameter) is nn.Parameter and parameter.requires_grad:
                if id(parameter) not in stand_ins:
                    stand_ins[id(parameter)] = nn.Parameter(parameter.data)
                    vars(stand_ins[id(parameter)]).update(vars(parameter))
                table[name] = stand_ins[id(parameter)]


class _UndoWrites(TorchDispatchMode):
    """Copies a tensor that is older than the block just before it is written, and a generator before it is used."""

    supports_higher_order_operators = True

    def __init__(self, allows_collectives: bool) -> None:
        super().__init__()
        self.refusal: str | None = None  # kept here, as torch may raise another error in place of ours
        self._allows_collectives = allows_collectives
        self._new_memory: set[int] = set()
        self._copied: set[tuple[Any, ...]] = set()
        self._copied_bytes = 0
        self.undo = ExitStack()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace and not self._allows_collectives:
            self._stop("it communicates with other ranks")
        if (generator := kwargs.get("generator")) is not None:
            self.undo.callback(generator.set_state, generator.get_state())
        for tensor in compat.written_tensors(func, args, kwargs):
            self._copy(tensor)
        result = func(*args, **kwargs)
        if compat.returns_new_memory(func):
            results = result if isinstance(result, list | tuple) else [result]
            self._new_memory.update(each.untyped_storage().data_ptr() for each in results if has_numbers(each))
        return result

    def _copy(self, tensor: Tensor) -> None:
        is_plain = has_numbers(tensor)
        place = (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else (id(tensor),)
        if place in self._copied or (is_plain and tensor.untyped_storage().data_ptr() in self._new_memory):
            return
        self._copied.add(place)
        self._copied_bytes += stored_bytes(tensor)
        if self._copied_bytes > _MOST_WRITTEN_BYTES:
            self._stop("it changes more than 1 GiB of tensors in place")
        self.undo.callback(restore, capture(tensor), tensor.detach() if is_plain else tensor)

    def _stop(self, reason: str) -> None:
        self.refusal = reason
        raise Stopped(reason)
