"""The private part of torch.distributed that resuming uses."""

from typing import Any

from torch.distributed import distributed_c10d

from ..core.requirements import require


def check(feature: str) -> None:
    require(feature, distributed_c10d, "_get_default_store")


def shared_store() -> Any:
    """The key-value store through which the ranks found each other. torch 2.4 has no public way to it."""
    return distributed_c10d._get_default_store()
