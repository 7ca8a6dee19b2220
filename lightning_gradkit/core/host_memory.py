"""How much host memory is left, under the limits of the machine, the container and the SLURM job."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# For each version: the folder, the limit, the use, and the prefix of the statistics that include the groups below.
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "", "memory.max", "memory.current", ""
_FILE_CACHE = "active_file", "inactive_file"  # counts as use, but the kernel drops it on demand


def free_memory(local_ranks: int) -> tuple[int, str]:
    """The bytes that are left under the tightest limit, and whose limit that is."""
    limits = [(psutil.virtual_memory().available, "machine")]
    limits += [(free, "container or job") for free in _free_in_cgroups()]
    if (allowed := _slurm_allowance()) is not None:  # some clusters enforce it by polling, without a cgroup
        limits.append((allowed - local_ranks * psutil.Process().memory_info().rss, "SLURM job"))
    free, owner = min(limits)
    return max(0, free), owner


def _free_in_cgroups() -> Iterator[int]:
    """In this process's group and in each above it. Inside a container, only the topmost folder exists."""
    lines: list[str] = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, prefix = _VERSION_1 if controllers else _VERSION_2
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / mount / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((folder / limit).read_text()) - int((folder / use).read_text()) + _cached(folder, prefix)


def _cached(folder: Path, prefix: str) -> int:
    path = folder / "memory.stat"
    words = path.read_text().split() if path.exists() else []
    return sum(int(words[words.index(prefix + name) + 1]) for name in _FILE_CACHE if prefix + name in words)


def _slurm_allowance() -> int | None:
    """SLURM gives MiB, and 0 for the whole node."""
    per_node, per_cpu, cpus = map(_variable, ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"))
    return (per_node or per_cpu * cpus) * 2**20 or None


def _variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def format_size(count: float) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / unit:.1f} {name}"
