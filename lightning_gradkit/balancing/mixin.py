"""Loss weights from gradient norms, for any LightningModule."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from . import compat
from .attach import attach
from .callback import Balanced
from .layer import LayerWatch
from .ledger import Ledger, ledger_of
from .probe import Probe
from .rules import NormRatio, Rule


class AdaptiveLossMixin(Balanced):
    """Weighs losses by their gradient norms at the last layer, as one process would on the whole batch.

    It needs no callback, no ``super()`` call and no particular place among the bases. Every rank must make the
    same calls. Without gradients, and in validation, the last training weights are used, or ones before any.

    ========================== ==========================================================
    Key                        Meaning over the window since the last row
    ========================== ==========================================================
    ``balance/weight/<name>``  mean weight
    ``balance/norm/<name>``    mean gradient norm of the unweighted loss at the last layer
    ``balance/cosine/<a>/<b>`` mean cosine between two losses' gradients
    ``balance/nonfinite``      probes so far after which the last good weights were kept
    ========================== ==========================================================

    Example::

        class Autoencoder(AdaptiveLossMixin, LightningModule):
            def get_last_layer(self):
                return self.decoder.conv_out

            def training_step(self, batch):
                ...
                return rec_loss + self.adaptive_weight(rec_loss, gan_loss) * gan_loss
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        attach(cls)

    def get_last_layer(self) -> nn.Module | Tensor:
        """Override this to return the layer at which gradients are compared, or its weight."""
        if inherited := getattr(super(), "get_last_layer", None):
            return inherited()
        raise NotImplementedError(
            f"{type(self).__name__} must define get_last_layer(), returning a layer or its weight."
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
        names = _pair_names(ledger_of(self), name, _is_training(self))
        losses = _means(dict(zip(names, (reference_loss, other_loss), strict=True)))
        weights, _ = _weigh(self, losses, NormRatio(eps, max_weight))
        return weights[1]

    @torch.compiler.disable
    def balance_losses(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Return the weighted sum of the losses' means, by the rule from ``configure_loss_balancer``."""
        if not (isinstance(losses, Mapping) and losses and all(isinstance(name, str) for name in losses)):
            raise TypeError('balance_losses takes losses by name, such as {"rec": rec_loss, "gan": gan_loss}.')
        rule = self._loss_rule()
        weights, terms = _weigh(self, _means({name: losses[name] for name in rule.order(losses)}), rule)
        first, *others = (term * weight for term, weight in zip(terms.values(), weights, strict=True))
        return sum(others, first)


def _weigh(module: Any, losses: dict[str, Tensor], rule: Rule) -> tuple[Tensor, dict[str, Tensor]]:
    """The weights, and the terms that they are for."""
    ledger = ledger_of(module)
    names = list(losses)
    first = losses[names[0]]
    if not _is_training(module):
        weights = ledger.weights(names, first.device)
    elif not ledger.is_due(names, rule):
        weights = ledger.hold(names, first.device)
    else:
        watch = ledger.watch or LayerWatch(module)
        probe = Probe(losses, watch, module.get_last_layer, compat.attached_trainer(module), rule.reuse_gradients)
        reading = probe.read(ledger.scales)
        weights = ledger.update(names, rule, reading)
        if rule.reuse_gradients:
            ledger.not_reused.update(losses.keys() - reading.replays.keys())
            losses = {**losses, **reading.replays}
    return weights.to(first.dtype, copy=True), losses  # a copy, which the caller may change


def _is_training(module: Any) -> bool:
    trainer = compat.attached_trainer(module)
    evaluating = trainer is not None and (trainer.evaluating or trainer.sanity_checking or trainer.predicting)
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and not evaluating


def _means(losses: Mapping[str, Any]) -> dict[str, Tensor]:
    """Scalars in fp32 or wider. A number, such as 0.0 for a loss that is switched off, reaches no layer."""
    device = next((loss.device for loss in losses.values() if isinstance(loss, Tensor)), None)
    means = {}
    for name, loss in losses.items():
        if isinstance(loss, Real):
            loss = torch.full((), float(loss), dtype=torch.float32, device=device)
        if not isinstance(loss, Tensor):
            raise TypeError(f"The loss {name!r} must be a tensor, got {type(loss).__name__}.")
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
