"""The machine's kernel sets, default thread count and available memory."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llamacy import _native
from llamacy._support import arguments


@dataclass(frozen=True)
class CPUInfo:
    """What `cpu_info()` reports about the processor.

    Attributes:
        isa: The kernel set in use, such as "avx2". LLAMACY_ISA forces one.
        available: The kernel sets that this processor can run.
        n_threads: The default thread count: the least of the physical cores, the affinity mask
            and the container's CPU quota.
    """

    isa: str
    available: tuple[str, ...]
    n_threads: int


def cpu_info() -> CPUInfo:
    """Returns the kernel set in use, those that are available, and the default thread count."""
    return CPUInfo(_native.selected_isa(), _native.available_isas(), default_threads())


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def allowed_cpus() -> set[int]:
    """Returns the CPUs in the affinity mask, or all of them on a system that has none."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _physical_cores(root: Path, cpus: set[int]) -> int:
    folder = root / "sys/devices/system/cpu"
    siblings = (
        _read_words(folder / f"cpu{cpu}/topology/thread_siblings_list") or [str(cpu)]
        for cpu in cpus
    )
    return len({words[0] for words in siblings})


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folder of each cgroup, v1 or v2, that encloses this process."""
    for line in _read_words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)
            )


def _cgroup_quota(root: Path) -> float:
    """Returns the tightest CPU quota of the enclosing cgroups, in CPUs, or else infinity."""
    quota = math.inf
    for folder in _cgroup_folders(root, "cpu"):
        limit = _read_words(folder / "cpu.max") or (
            _read_words(folder / "cpu.cfs_quota_us") + _read_words(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def available_memory(root: Path = Path("/")) -> int:
    """Returns the least of the physical memory, MemAvailable and any cgroup limit, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    words = _read_words(root / "proc/meminfo")
    if "MemAvailable:" in words:
        limits.append(1024 * int(words[words.index("MemAvailable:") + 1]))
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _read_words(folder / name) if word.isdigit()]
    return min(limits)


def default_threads(root: Path = Path("/")) -> int:
    """Returns the least of the physical cores, the affinity mask and the cgroup's CPU quota."""
    least = min(_physical_cores(root, allowed_cpus()), _cgroup_quota(root), _native.MAX_THREADS)
    return max(1, int(least))


def thread_count(name: str, count: int | None) -> int:
    """Checks a thread count that a user gave, or returns the default for None."""
    if count is None:
        return default_threads()
    return arguments.integer(name, count, 1, _native.MAX_THREADS)


def new_pool() -> _native.Pool:
    """Returns a native thread pool whose threads may run on any of the allowed CPUs."""
    return _native.Pool(len(allowed_cpus()))
