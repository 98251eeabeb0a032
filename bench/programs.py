"""Running llamacy and its peers as separate processes."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Test(NamedTuple):
    n_prompt: int
    n_gen: int

    def __str__(self) -> str:
        return f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"


class Finished(NamedTuple):
    stdout: str
    stderr: str
    peak_bytes: int


def run(command: Sequence[object]) -> Finished:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise SystemExit(f"{command[0]} failed:\n{err.read()[-2000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Finished(out.read(), err.read(), usage.ru_maxrss * unit)


@dataclass(frozen=True)
class Engine:
    """A program that takes llama-bench's flags. Each of its `variants` is a set of further ones."""

    name: str
    command: tuple[str, ...]
    variants: tuple[tuple[str, ...], ...] = ((),)

    def measure(
        self, variant: Sequence[str], model: Path, test: Test, threads: int, repetitions: int
    ) -> tuple[float, int]:
        """Tokens a second, and the peak of resident memory."""
        flags = ["-m", model, "-p", test.n_prompt, "-n", test.n_gen, "-t", threads]
        done = run([*self.command, *flags, "-r", repetitions, "-o", "json", *variant])
        (record,) = json.loads(done.stdout[done.stdout.index("[\n") :])
        return record["avg_ts"], done.peak_bytes


LLAMACY = Engine("llamacy", (sys.executable, "-m", "llamacy", "bench"))


def llama_cpp(program: Path) -> Engine:
    return Engine("llama.cpp", (str(program),), (("-fa", "1"), ("-fa", "0")))


def ik_llama_cpp(program: Path) -> Engine:
    return Engine("ik_llama.cpp", (str(program),), (("-rtr", "1"), ("-rtr", "0")))
