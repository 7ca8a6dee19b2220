"""Ties the mixin into a class so that neither the order of its bases nor a missing ``super()`` matters."""

import functools
from collections.abc import Callable
from typing import Any

from ..engine.coordinator import enlist
from ..engine.framework import check_import_name, pl
from .callback import LossWeightLog
from .ledger import CHECKPOINT_KEY, ledger_of


def attach(cls: type) -> None:
    """Called for every subclass of the mixin. Each step can run twice, as it does along a ``super()`` chain."""
    _extend(cls, "on_save_checkpoint", before=_save)
    _extend(cls, "on_load_checkpoint", after=_load)
    _extend(cls, "_load_from_state_dict", after=_receive)
    inherited = getattr(cls, "trainer", None)
    if isinstance(inherited, property) and inherited.fset is not None:
        cls.trainer = inherited.setter(functools.partial(_set_trainer, inherited.fset))  # type: ignore[attr-defined]


def _extend(
    cls: type, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    if not hasattr(cls, name):
        return
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if before:
            before(self, *args, **kwargs)
        # Looked up at each call, because a subclass can put other bases after this one.
        original = getattr(super(cls, self), name) if own is None else own.__get__(self, type(self))  # type: ignore[arg-type]
        result = original(*args, **kwargs)
        if after:
            after(self, *args, **kwargs)
        return result

    setattr(cls, name, method)


def _set_trainer(set_inherited: Callable[[Any, Any], None], module: Any, trainer: Any) -> None:
    set_inherited(module, trainer)
    check_import_name(trainer)
    if isinstance(trainer, pl.Trainer):
        enlist(trainer, LossWeightLog)


def _save(module: Any, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
    checkpoint[CHECKPOINT_KEY] = ledger_of(module).state_dict()


def _load(module: Any, checkpoint: dict[str, Any], *_: Any, **__: Any) -> None:
    if CHECKPOINT_KEY in checkpoint:
        ledger_of(module).load_state_dict(checkpoint[CHECKPOINT_KEY])


def _receive(module: Any, state_dict: Any, prefix: str, local_metadata: Any, *_: Any, **__: Any) -> None:
    """The other end of ``compat_balancing.send_to_parent``."""
    _load(module, local_metadata)
