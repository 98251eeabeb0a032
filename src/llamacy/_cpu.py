"""The processor: its kernel sets, and how many threads are worth running."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from llamacy import _native


@dataclass(frozen=True)
class CPUInfo:
    """`isa` is the kernel set in use, out of `available`; `n_threads` is the default count."""

    isa: str
    available: tuple[str, ...]
    n_threads: int


def cpu_info() -> CPUInfo:
    return CPUInfo(_native.selected_isa(), _native.available_isas(), default_threads())


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _physical_cores(root: Path, cpus: set[int]) -> int:
    folder = root / "sys/devices/system/cpu"
    siblings = (
        _words(folder / f"cpu{cpu}/topology/thread_siblings_list") or [str(cpu)] for cpu in cpus
    )
    return len({words[0] for words in siblings})


def _cgroup_quota(root: Path) -> float:
    """The CPUs that the tightest enclosing control group allows, in either version of them."""
    quota = math.inf
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            limit = _words(folder / "cpu.max") or (
                _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            )
            if len(limit) == 2 and limit[0].isdigit():
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def default_threads(root: Path = Path("/")) -> int:
    """The least of the physical cores, the affinity mask and the control group's quota."""
    least = min(_physical_cores(root, allowed_cpus()), _cgroup_quota(root), _native.MAX_THREADS)
    return max(1, int(least))


def new_pool() -> _native.Pool:
    return _native.Pool(len(allowed_cpus()))
