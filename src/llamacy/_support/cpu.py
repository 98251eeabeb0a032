"""The machine's kernel sets, default thread count and available memory."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from llamacy import _native
from llamacy._support import arguments

_ENOUGH_CORES = 4


@dataclass(frozen=True)
class CPUInfo:
    """What `cpu_info()` reports about the processor.

    Attributes:
        isa: The kernel set in use, such as "avx2". LLAMACY_ISA forces one.
        available: The kernel sets that this processor can run.
        n_threads: The default thread count: the performance cores of one socket, or all the cores
            if those are fewer than four. On Linux it is within the affinity mask and the CPU quota.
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


def _listed_cpus(words: list[str]) -> set[int]:
    """Reads a list such as "0-3,8"."""
    ranges = (part.partition("-") for word in words for part in word.split(","))
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _cores_on_linux(root: Path, cpus: set[int]) -> tuple[int, int, int]:
    """Returns what `_native.count_cores` does elsewhere, but of these CPUs."""
    system = root / "sys/devices/system"

    def of_each(name: str) -> dict[int, str]:
        found = {cpu: _read_words(system / f"cpu/cpu{cpu}/{name}") for cpu in cpus}
        return {cpu: words[0] for cpu, words in found.items() if words}

    cores = {cpu: str(cpu) for cpu in cpus} | of_each("topology/thread_siblings_list")
    # Intel's hybrid processors list their performance cores, and Arm's give each a capacity.
    fast = _listed_cpus(_read_words(root / "sys/devices/cpu_core/cpus")) & cpus
    if not fast and (capacities := {cpu: int(x) for cpu, x in of_each("cpu_capacity").items()}):
        fast = {cpu for cpu, own in capacities.items() if own > 0.6 * max(capacities.values())}
    # A virtual machine may call each core a socket, but then they share their memory.
    n_sockets = len(_listed_cpus(_read_words(system / "node/online")))
    if n_sockets > 1:
        n_sockets = min(n_sockets, len(set(of_each("topology/physical_package_id").values())))
    return len(set(cores.values())), len({cores[cpu] for cpu in fast or cpus}), max(n_sockets, 1)


def count_cores(root: Path = Path("/")) -> tuple[int, int, int]:
    """Returns the physical cores that may be used, the performance cores, and the sockets."""
    counts = _native.count_cores()
    return counts if counts[0] else _cores_on_linux(root, allowed_cpus())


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
    """Returns the free bytes, within any cgroup limit. On macOS it is all the physical memory."""
    limits = [_native.most_free_memory()]
    words = _read_words(root / "proc/meminfo")
    if "MemAvailable:" in words:
        limits.append(1024 * int(words[words.index("MemAvailable:") + 1]))
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _read_words(folder / name) if word.isdigit()]
    return min(limits)


def default_threads(root: Path = Path("/")) -> int:
    """Returns the performance cores of one socket, within any affinity mask and CPU quota.

    Every op waits for its slowest thread, and another socket's memory is slow to read. But very few
    performance cores are better off with the help of the others.
    """
    n_all, n_fast, n_sockets = count_cores(root)
    n_cores = n_fast // n_sockets if n_fast // n_sockets >= _ENOUGH_CORES else n_all
    return max(1, int(min(n_cores, _cgroup_quota(root), _native.MAX_THREADS)))


def thread_count(name: str, count: int | None) -> int:
    """Checks a thread count that a user gave, or returns the default for None."""
    if count is None:
        return default_threads()
    return arguments.integer(name, count, 1, _native.MAX_THREADS)


def new_pool() -> _native.Pool:
    """Returns a native thread pool whose threads may run on any of the allowed CPUs."""
    return _native.Pool(len(allowed_cpus()))


def bandwidth(n_threads: int) -> float:
    """Measures the most bytes a second that so many threads can read from memory."""
    with closing(new_pool()) as pool:
        return _native.measure_bandwidth(_native.Call(pool, n_threads))


def processor_name() -> str:
    words = " ".join(_read_words(Path("/proc/cpuinfo")))
    found = re.search(r"model name : (.*?) (stepping|microcode|cpu MHz|BogoMIPS)", words)
    return found[1] if found else platform.processor() or platform.machine()
