"""Checks that the private names of torch and Lightning on which a feature rests are still there."""

import sys
from operator import attrgetter

TESTED_VERSIONS = "torch 2.4 to 2.16 and Lightning 2.4 to 2.6"


def require(feature: str, owner: object, *names: str) -> None:
    """Refuse ``feature`` unless ``owner`` has each of the dotted ``names``.

    Without this, an override of a method that has gone, or a write to a flag that has, would fail in silence.
    """
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            owner_name = getattr(owner, "__name__", type(owner).__name__)
            raise RuntimeError(
                f"{feature} needs {owner_name}.{name}, which is missing in {_installed_versions()}. It is tested "
                f"with {TESTED_VERSIONS}. Install one of these, upgrade lightning-gradkit, or leave {feature} out."
            ) from None


def _installed_versions() -> str:
    loaded = [name for name in ("torch", "lightning", "pytorch_lightning") if name in sys.modules]
    return " with ".join(f"{name} {sys.modules[name].__version__}" for name in loaded)
