"""Running llamacy and its peers as separate processes."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# llama-batched-bench needs a prompt in each sequence.
SEQUENCE_DEPTH = 16


class Test(NamedTuple):
    """A test is pp512, tg128, tg128@4096 (at that depth) or tg128x8 (sequences at once)."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_seq: int
    n_threads: int

    @classmethod
    def parse(cls, text: str, n_threads: int) -> "Test":
        match = re.fullmatch(r"pp([1-9]\d*)|tg([1-9]\d*)(?:@(\d+)|x([1-9]\d*))?", text)
        if not match:
            raise SystemExit(f"{text} is not a test. {cls.__doc__}")
        n_prompt, n_gen, n_depth, n_seq = (int(group or 0) for group in match.groups())
        return cls(n_prompt, n_gen, SEQUENCE_DEPTH if n_seq else n_depth, n_seq, n_threads)


class Finished(NamedTuple):
    """A process's output, and the `time.time()` at which it was started."""

    stdout: str
    stderr: str
    started: float


def program_path(text: str) -> Path:
    """Checks that `text` names a program, and returns its absolute path.

    A relative Path would lose its "./", and the name would then be looked for on PATH.
    """
    if not os.access(text, os.X_OK) or os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(text).absolute()


# This runs as a small process of its own, because a child's peak memory starts at its parent's.
_TIME_AND_PEAK = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))
"""


def own_peak() -> int:
    """Returns the most bytes that this process has had in memory, on Linux."""
    # Unlike getrusage's figure, this one does not start from the parent's.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def time_and_peak(command: Sequence[object]) -> tuple[float, float]:
    """Runs a program, and returns its seconds from start to exit and its peak bytes."""
    seconds, peak = run([sys.executable, "-S", "-c", _TIME_AND_PEAK, *command]).stdout.split()
    return float(seconds), float(peak)


def run(command: Sequence[object]) -> Finished:
    started = time.time()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return Finished(done.stdout, done.stderr, started)


@dataclass(frozen=True)
class Engine:
    """A program that takes llama-bench's flags. `flag_sets` are the tuning flags to try."""

    name: str
    command: tuple[str, ...]
    size_flags: Callable[[Test], Sequence[object]]
    no_warmup: tuple[str, ...] = ("--no-warmup",)
    flag_sets: tuple[tuple[str, ...], ...] = ((),)
    # These are the same sets as llama-batched-bench spells them, if the engine has that program.
    batched_flag_sets: tuple[tuple[str, ...], ...] = ()

    def load(self, flag_set: int, model: Path, n_threads: int) -> tuple[float, float]:
        """Returns the seconds and peak bytes to start, load the model and compute one token."""
        sizes = self.size_flags(Test(0, 1, 0, 0, n_threads))
        flags = [*sizes, *self.flag_sets[flag_set], *self.no_warmup]
        return time_and_peak([*self.command, "-m", model, "-t", n_threads, *flags, "-r", 1])

    def measure(
        self, flag_set: int, model: Path, test: Test, repetitions: int, warm_up: bool
    ) -> float:
        """Runs a test with one set of flags, and returns its tokens a second."""
        common = ["-m", model, "-t", test.n_threads]
        if test.n_seq and self.batched_flag_sets:
            program = Path(self.command[0]).with_name("llama-batched-bench")
            sizes = ["-npp", test.n_depth, "-ntg", test.n_gen, "-npl", test.n_seq]
            n_ctx = test.n_seq * (test.n_depth + test.n_gen + 256)
            done = run([program, *common, *sizes, "-c", n_ctx, *self.batched_flag_sets[flag_set]])
            row = re.findall(r"^\|[\d. |]+\|$", done.stdout + done.stderr, re.MULTILINE)[-1]
            return float(row.split("|")[8])
        flags = [
            *self.size_flags(test),
            *self.flag_sets[flag_set],
            *(() if warm_up else self.no_warmup),
        ]
        done = run([*self.command, *common, *flags, "-r", repetitions, "-o", "json"])
        (record,) = json.loads(done.stdout[done.stdout.index("[\n") :])
        return float(record["avg_ts"])


def _size_flags(test: Test) -> list[object]:
    return ["-p", test.n_prompt, "-n", test.n_gen, "-d", test.n_depth]


def _ik_size_flags(test: Test) -> list[object]:
    if test.n_depth:
        return ["-p", 0, "-n", 0, "-gp", f"{test.n_depth},{test.n_gen}"]
    return ["-p", test.n_prompt, "-n", test.n_gen]


LLAMACY = Engine(
    "llamacy",
    (sys.executable, "-m", "llamacy", "bench"),
    lambda test: [*_size_flags(test), "-s", test.n_seq or 1],
)


def llama_cpp(program: Path) -> Engine:
    flag_sets = (("-fa", "1"), ("-fa", "0"))
    return Engine(
        "llama.cpp", (str(program),), _size_flags, flag_sets=flag_sets, batched_flag_sets=flag_sets
    )


def ik_llama_cpp(program: Path) -> Engine:
    flag_sets = (("-rtr", "1"), ("-rtr", "0"), ("-rtr", "1", "-fa", "0"))
    batched = (("-rtr",), (), ("-rtr", "-fa", "0"))
    return Engine("ik_llama.cpp", (str(program),), _ik_size_flags, ("-w", "0"), flag_sets, batched)
