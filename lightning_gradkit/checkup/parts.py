"""A model's modules and parameters by name, and which of them the user has set aside on purpose."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..core.names import without_wrappers
from ..core.optimizers import parameters_of
from .samples import Samples

_TEACHER = re.compile(
    r"(^|[._])(teacher|ema|target|momentum|frozen|ref|reference|shadow|avg|averaged?|swa|old)([._\d]|$)"
    r"(?!emb|pos|tok)"  # a translator's target_embedding
)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """The modules above a name, from the nearest to the root, whose name is empty."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def is_inside(name: str, module_name: str) -> bool:
    return not module_name or f"{name}.".startswith(f"{module_name}.")


class Parts:
    """The model as it is at one moment."""

    def __init__(self, root: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.root = root
        named = [(without_wrappers(name), module) for name, module in root.named_modules()]
        self.modules = dict(named)
        self._module_names = {id(module): name for name, module in named}
        self.parameters: dict[str, Tensor] = {without_wrappers(name): p for name, p in root.named_parameters()}
        self.note_optimizers(optimizers)

    def note_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.held = {id(p): index for index, optimizer in enumerate(optimizers) for p in parameters_of(optimizer)}

    def name_of(self, module: nn.Module | None) -> str | None:
        return self._module_names.get(id(module))

    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.parameters.items() if p.requires_grad and not is_lazy(p)}

    def optimized(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.trainable().items() if id(p) in self.held}

    def names_under(self, module_name: str) -> list[str]:
        return [name for name in self.parameters if is_inside(name, module_name)]

    def is_set_aside(self, name: str) -> bool:
        """Whether a parameter belongs to something like a teacher: named so, or in eval mode in a training model."""
        owner = self.modules.get(parent_of(name), self.root)
        return (self.root.training and not owner.training) or _TEACHER.search(name.lower()) is not None


def copies(weights: Samples) -> set[str]:
    """The modules that start as a deep copy of another, as teachers do. Clones in a stack of layers do not count."""
    first_with: dict[bytes, str] = {}
    found = set()
    for name, sample in weights.items():
        if sample.min() == sample.max():
            continue
        ours = name.split(".")
        theirs = first_with.setdefault(sample.tobytes(), name).split(".")
        while ours and theirs and ours[-1] == theirs[-1]:
            ours.pop()
            theirs.pop()
        if ours and theirs and not ours[-1].isdigit():
            found.add(".".join(ours))
    return found


def is_inside_any(name: str, module_names: Iterable[str]) -> bool:
    return any(is_inside(name, module_name) for module_name in module_names)
