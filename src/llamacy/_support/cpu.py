"""The processor: its kernel sets, how many threads are worth running, and the memory at hand."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llamacy import _native
from llamacy._support import arguments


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


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of those that enclose this process, in either version of them."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)
            )


def _cgroup_quota(root: Path) -> float:
    """The CPUs that the tightest of them allows."""
    quota = math.inf
    for folder in _control_groups(root, "cpu"):
        limit = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the system has to spare, if it says, and the control groups' limits."""
    limits, words = (
        [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")],
        _words(root / "proc/meminfo"),
    )
    if "MemAvailable:" in words:
        limits.append(1024 * int(words[words.index("MemAvailable:") + 1]))
    for folder in _control_groups(root, "memory"):
        limits += map(
            int,
            filter(
                str.isdigit,
                _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"),
            ),
        )
    return min(limits)


def default_threads(root: Path = Path("/")) -> int:
    """The least of the physical cores, the affinity mask and the control group's quota."""
    least = min(_physical_cores(root, allowed_cpus()), _cgroup_quota(root), _native.MAX_THREADS)
    return max(1, int(least))


def thread_count(name: str, count: int | None) -> int:
    """Checks a thread count that a user gave, or gives the default for None."""
    if count is None:
        return default_threads()
    return arguments.integer(name, count, 1, _native.MAX_THREADS)


def new_pool() -> _native.Pool:
    return _native.Pool(len(allowed_cpus()))
