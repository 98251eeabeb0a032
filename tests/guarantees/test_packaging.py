"""The installed package: its files, its symbols, and the processor that it needs."""

import importlib.metadata
import importlib.resources
import os
import platform
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import llamacy
from llamacy import _native

from support import all_logits, assert_same_bits, some_tokens

DECODE = """
import sys

import numpy as np

import llamacy

path, saved, *tokens = sys.argv[1:]
with llamacy.Model(path) as model, llamacy.Context(model) as context:
    np.save(saved, context.decode(llamacy.Batch(list(map(int, tokens)), output="all")).logits)
print(llamacy.cpu_info().isa, *llamacy.cpu_info().available)
"""


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    command = [program, *map(str, arguments)]
    environment = os.environ | {"LLAMACY_ISA": ""}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)


def output_of(*command):
    done = run(*command)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize(
    "name", ["py.typed", "_native.pyi", "include/llamacy_driver.h", "include/llamacy_driver.pxd"]
)
def test_the_files_for_type_checkers_and_extensions_are_installed(name):
    assert (importlib.resources.files("llamacy") / name).is_file()


def test_the_metadata_has_the_version_of_the_package():
    assert importlib.metadata.version("llamacy") == llamacy.__version__


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_the_module_exports_only_its_entry_point():
    listed = output_of("nm", "--dynamic", "--defined-only", _native.__file__)
    assert [line.split()[-1] for line in listed.splitlines()] == ["PyInit__native"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86")
def test_a_processor_without_avx_gives_the_same_bits(mixed_path, tmp_path):
    tokens, saved = some_tokens(9), tmp_path / "logits.npy"
    # NumPy's wheels run on nothing older.
    emulator = ["qemu-x86_64", "-cpu", "Nehalem"]
    if run(*emulator, sys.executable, "-c", "import numpy").returncode == -signal.SIGILL:
        pytest.skip(
            "NumPy itself needs AVX here, as when OPENBLAS_CORETYPE names a newer processor"
        )
    printed = output_of(*emulator, sys.executable, "-c", DECODE, mixed_path, saved, *tokens)
    assert printed.split() == ["scalar", "scalar"]
    with llamacy.Model(mixed_path) as model:
        assert_same_bits(np.load(saved), all_logits(model, tokens))
