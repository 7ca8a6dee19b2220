"""What callbacks need for an exact resume beyond the state that Lightning saves."""

from copy import deepcopy
from typing import Any

from torch import Tensor

from ..core.nested import Path, leaves
from ..engine.callback import KitCallback
from ..engine.coordinator import callbacks_of, members_of, status_of
from ..engine.framework import pl
from ..engine.pickling import is_ours

EARLY_STOPPING = "EarlyStopping"
_MAX_ENTRIES = 2**20  # more is a copy of the weights, which would be in the checkpoint twice


def foreign_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    """All but the kit's, which look after their own resume, and those that only save or show."""
    passive = (pl.callbacks.ModelCheckpoint, pl.callbacks.ProgressBar)
    everyone = callbacks_of(trainer, pl.Callback)
    return [each for each in everyone if not isinstance(each, passive) and not is_ours(type(each))]


def overrides(owner: Any, *hooks: str, base: type = pl.Callback) -> bool:
    """Whether a callback or the module has its own version of any of these hooks, in its class or as an attribute."""
    if isinstance(owner, pl.LightningModule):
        base = pl.LightningModule
    return any(getattr(getattr(owner, hook, None), "__func__", None) is not getattr(base, hook) for hook in hooks)


def tensors_in(state: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves(state) if isinstance(leaf, Tensor)}


def copy_of(state: Any, like: Any = None) -> Any:
    """A deep copy, also of tensors that belong to a graph, each on the device of its counterpart in ``like``."""
    counterparts = tensors_in(like)
    copies = {
        id(tensor): tensor.detach().to(counterparts.get(path, tensor).device, copy=True)
        for path, tensor in tensors_in(state).items()
    }
    return deepcopy(state, copies)


def rank_states(trainer: pl.Trainer) -> dict[str, Any]:
    members = members_of(trainer, KitCallback) if trainer.world_size > 1 else []
    return {each.state_key: deepcopy(state) for each in members if (state := each.kit_save_rank_state()) is not None}


def load_rank_states(trainer: pl.Trainer, states: dict[str, Any]) -> None:
    for member in members_of(trainer, KitCallback):
        if member.state_key in states:
            member.kit_load_rank_state(states[member.state_key])


def before_closing(trainer: pl.Trainer, cuts_epoch: bool) -> dict[str, dict[str, Any]]:
    """The states that the end of a run changes, and that a checkpoint saved after it should not hand on.

    The kit writes a last row, which empties its windows. If the run ``cuts_epoch`` short, Lightning also calls
    the hooks of an epoch's end, where EarlyStopping, say, counts one more epoch.
    """
    states = {}
    for member in members_of(trainer, KitCallback):
        if overrides(member, "kit_collect", "kit_write_row", base=KitCallback):
            small = {key: value for key, value in member.state_dict().items() if _is_small(value)}
            states[member.state_key] = copy_of(small)
    for callback in foreign_callbacks(trainer) if cuts_epoch else ():
        if overrides(callback, "on_validation_epoch_end", "on_validation_end", "on_train_epoch_end"):
            state = callback.state_dict()
            if state and _is_small(state):
                states[callback.state_key] = copy_of(state)
    return states


def _is_small(state: Any) -> bool:
    return sum(tensor.numel() for tensor in tensors_in(state).values()) <= _MAX_ENTRIES


def lasting_stop(trainer: pl.Trainer) -> str | None:
    """Who has set ``should_stop`` for good. A Timer or a signal handler sets it to end this job only."""
    for each in callbacks_of(trainer, pl.callbacks.EarlyStopping):
        has_reason = getattr(each, "stopping_reason_message", None)  # from Lightning 2.6 on
        if each.stopped_epoch or each.wait_count >= max(each.patience, 1) or has_reason:
            return EARLY_STOPPING
    status = status_of(trainer)
    return "should_stop" if status.preempted and not status.stop_may_be_signals else None
