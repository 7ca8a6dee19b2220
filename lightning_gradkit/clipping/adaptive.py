"""The base of the clippers that learn their limit from earlier steps."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..engine.gradient_callback import GradientCallback
from ..engine.step import GradientStep

State = dict[str, Tensor]


class AdaptiveClipper(GradientCallback):
    """Keeps a few tensors for each optimizer, beside the norms, and moves them on after healthy steps only."""

    clips = True
    norm_type = 2.0

    def __init__(
        self,
        optimizers: int | Sequence[int] | None,
        log_every_n_steps: int | None,
        rank_local: str | Sequence[str] | None,
    ) -> None:
        super().__init__(optimizers, log_every_n_steps, rank_local)
        self.reset()

    def reset(self) -> None:
        self._states: dict[int, State] = {}

    def fit_state(self, state: State, step: GradientStep) -> State:
        """Return the state, empty at first, in the shapes that ``advance`` will return."""
        raise NotImplementedError

    def advance(self, state: State, step: GradientStep) -> tuple[Tensor, State]:
        """Return the factor and the next state, as new tensors and with no host read."""
        raise NotImplementedError

    def propose(self, step: GradientStep) -> Tensor:
        like = step.edited.present
        known = self._states.get(step.optimizer_index, {})
        state = self.fit_state({name: value.to(like) for name, value in known.items()}, step)
        factor, following = self.advance(state, step)
        healthy = step.healthy.to(like.device, non_blocking=True)
        self._states[step.optimizer_index] = {name: following[name].where(healthy, state[name]) for name in state}
        return factor

    def save_state(self) -> dict[str, Any]:
        return {"states": dict(self._states)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._states = dict(state["states"])

    def save_statistics(self) -> Any:
        return self.save_state()

    def load_statistics(self, statistics: Any) -> None:
        self.load_state(statistics)
