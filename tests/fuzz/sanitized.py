"""A copy of llamacy that is built with sanitizers, and how to run Python over it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from support import best_kernels

TESTS = Path(__file__).parent.parent
SANITIZERS = ("address", "thread")
_RUNTIMES = {"address": "libasan.so", "thread": "libtsan.so"}
_FLAGS = "-g1 -fno-sanitize-recover=all -fsanitize=float-cast-overflow"


def _options(sanitizer):
    if sanitizer == "guided":
        # The runtime comes with the fuzzer. Coverage of the kernels' loops would only slow it.
        flags = "-g1 -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"
        flags += f" -fsanitize-coverage-ignorelist={TESTS / 'fuzz' / 'uncovered.txt'}"
        flags += f" -fsanitize-ignorelist={TESTS / 'fuzz' / 'unchecked.txt'}"
        return [f"-Dc_args={flags}", "-Dkernels=scalar"]
    # Other sets would only take time to build, and kernels know nothing of threads.
    if sanitizer == "thread":
        return ["-Db_sanitize=thread", "-Dkernels=scalar"]
    return ["-Db_sanitize=address,undefined", f"-Dkernels={best_kernels()}", f"-Dc_args={_FLAGS}"]


def install(build, sanitizer, target):
    """Builds llamacy with a sanitizer into `target`. An existing `build` is only updated."""
    options = [*_options(sanitizer), "-Db_lundef=false", "-Doptimization=1"]
    compiler = "clang" if sanitizer == "guided" else "gcc"
    sources = TESTS.parent / "src" / "llamacy"
    shutil.copytree(sources, target / "llamacy", ignore=shutil.ignore_patterns("_native"))
    with FileLock(build.with_suffix(".lock")):
        setup = [] if build.exists() else [["meson", "setup", build, TESTS.parent, *options]]
        for command in [*setup, ["ninja", "-C", build]]:
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"CC": compiler}
            )
            assert done.returncode == 0, done.stdout[-3000:]
        shutil.copy(next(build.rglob("_native.*.so")), target / "llamacy")


def python(folder, sanitizer, *arguments):
    """Runs Python on the copy, without `site`, through which an editable install would hide it."""
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in (_RUNTIMES[sanitizer], "libstdc++.so")
    ]
    return subprocess.run(command(*arguments), env=environment(folder, libraries)).returncode


def environment(folder, libraries):
    path = [folder, TESTS, *sys.path]
    return os.environ | {
        "LD_PRELOAD": ":".join(libraries),
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        # Python never frees some things. live_objects() and test_allocation.py look for our leaks.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=2",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f"halt_on_error=1:suppressions={TESTS / 'fuzz' / 'thread.suppressions'}",
        "OPENBLAS_NUM_THREADS": "1",
        "LLAMACY_ISA": "",
    }


def command(*arguments):
    # The sanitizers' shadow memory can collide with addresses that are chosen at random.
    return ["setarch", "--addr-no-randomize", sys.executable, "-S", *map(str, arguments)]
