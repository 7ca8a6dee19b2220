"""The module paths of release 0.1.0, which its pickles name. Nothing here runs until an import of one has failed."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGES = ("lightning_gradkit.pytorch_lightning", "lightning_gradkit")
_GONE = ("callbacks", "runtime", "core.locator", "core.schedules", "core.spikes", "core.units")


def _package_of(module_name: str) -> str | None:
    for package in _PACKAGES:
        if any(f"{module_name}.".startswith(f"{package}.{path}.") for path in _GONE):
            return package
    return None


def _look_up(module_name: str, name: str) -> Any:
    """A callback is today's class of that name. Any other class was a helper, and only has to unpickle."""
    package = import_module(str(_package_of(module_name)))
    if module_name.startswith(f"{package.__name__}.callbacks.") and name in package.__all__:
        return getattr(package, name)
    if name == "_eager" or name.removeprefix("_")[:1].isupper():
        return import_module(f"{package.__name__}.engine.old_pickles").stand_in(name)
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("lightning_gradkit.") or _package_of(name) is None:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__)


sys.meta_path.append(_Finder())
