"""Loss weights from gradient norms, for any LightningModule."""

import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..engine.coordinator import enlist, status_of
from ..engine.framework import check_import_name, pl
from . import compat
from .callback import Balanced, LossWeightLog
from .graph import Layer
from .ledger import CHECKPOINT_KEY, Ledger, ledger_of
from .rules import NormRatio, PairRatio, Rule


class AdaptiveLossMixin(Balanced):
    """Weighs losses by their gradient norms at the last layer, as one process would on the whole batch.

    It needs no callback, no ``super()`` call and no particular place among the bases. Every rank must make the
    same calls. Without gradients, and in validation, the last training weights are used, or ones before any.

    A loss whose gradient is zero keeps its last weight. The weights, norms and cosines are logged under ``balance/``.

    Example::

        class Autoencoder(AdaptiveLossMixin, LightningModule):
            def get_last_layer(self):
                return self.decoder.conv_out

            def training_step(self, batch):
                ...
                return rec_loss + self.adaptive_weight(rec_loss, gan_loss) * gan_loss
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Extend it so that neither its bases' order nor a missing ``super()`` matters. Each step may run twice."""
        super().__init_subclass__(**kwargs)
        _extend(cls, "on_save_checkpoint", before=_save)
        _extend(cls, "on_load_checkpoint", after=_load)
        _extend(cls, "_load_from_state_dict", after=_receive)
        inherited = getattr(cls, "trainer", None)
        if isinstance(inherited, property) and inherited.fset is not None:
            cls.trainer = inherited.setter(functools.partial(_set_trainer, inherited.fset))  # type: ignore[attr-defined]

    def get_last_layer(self) -> Layer | Iterable[Layer]:
        """Override this to return where gradients are compared: a module, a parameter, or a list of them.

        A module stands for its ``weight``, and one without a ``weight`` for all its trainable parameters.
        """
        if inherited := getattr(super(), "get_last_layer", None):
            return inherited()
        raise NotImplementedError(
            f"{type(self).__name__} must define get_last_layer(), returning the layers to compare at."
        )

    def configure_loss_balancer(self) -> Rule:
        """Override this to choose the rule of ``balance_losses``. It is called once per ``fit``."""
        inherited = getattr(super(), "configure_loss_balancer", NormRatio)
        return inherited()

    @torch.compiler.disable
    def adaptive_weight(
        self,
        reference_loss: Tensor,
        other_loss: Tensor,
        eps: float = 1e-5,
        max_weight: float = 1e4,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Return the detached weight ``|∇reference| / (|∇other| + eps)``, at most ``max_weight``.

        Args:
            reference_loss: The loss to match. Unreduced losses are averaged first.
            other_loss: The loss that the weight is for.
            eps: Added to the divisor.
            max_weight: The cap.
            name: Names the weight in logs and checkpoints. Without it, the calls of a step are "other",
                "other2" and so on, in their order.
        """
        ledger = ledger_of(self)
        is_training = _is_training(self)
        names = _pair_names(ledger, name, is_training)
        losses = _means(dict(zip(names, (reference_loss, other_loss), strict=True)))
        weights, _ = ledger.weigh(self, losses, PairRatio(eps, max_weight), is_training)
        return weights[1].clone()  # the caller may change it

    @torch.compiler.disable
    def balance_losses(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the losses' means, by the rule from ``configure_loss_balancer``."""
        if not (isinstance(losses, Mapping) and losses and all(isinstance(name, str) for name in losses)):
            raise TypeError('balance_losses takes losses by name, such as {"rec": rec_loss, "gan": gan_loss}.')
        ledger = ledger_of(self)
        rule = ledger.configured_rule(self.configure_loss_balancer)
        weights, terms = ledger.weigh(self, _means(losses), rule, _is_training(self))
        first, *others = (term * weight for term, weight in zip(terms, weights, strict=True))
        return sum(others, first)


def _is_training(module: Any) -> bool:
    trainer = compat.attached_trainer(module)
    if trainer is not None and (trainer.state.stage not in (None, "train") or status_of(trainer).in_second_run):
        return False
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def _means(losses: Mapping[str, Any]) -> dict[str, Tensor]:
    """Scalars in fp32 or wider. A number, such as 0.0 for a loss that is switched off, reaches no layer."""
    means = {}
    for name, loss in losses.items():
        if not isinstance(loss, (Tensor, Real)):
            raise TypeError(f"The loss {name!r} must be a tensor, got {type(loss).__name__}.")
        if not isinstance(loss, Tensor):
            device = next((other.device for other in losses.values() if isinstance(other, Tensor)), None)
            loss = torch.full((), float(loss), dtype=torch.float32, device=device)
        elif loss.dtype != torch.float32:
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        means[name] = loss.mean() if loss.ndim else loss
    return means


def _pair_names(ledger: Ledger, name: str | None, training: bool) -> tuple[str, str]:
    if name is not None:
        if not (isinstance(name, str) and name):
            raise ValueError(f"name must be a word such as 'gan', got {name!r}.")
        return f"{name}_reference", name
    number = 1
    if ledger.unnamed_calls is not None:
        ledger.unnamed_calls += 1
        number = ledger.unnamed_calls
    while not training and number > 1 and f"other{number}" not in ledger.losses:
        number -= 1  # validation may ask more often than training did
    suffix = str(number) if number > 1 else ""
    return f"reference{suffix}", f"other{suffix}"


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
    """The other end of ``compat.send_to_parent``."""
    _load(module, local_metadata)
