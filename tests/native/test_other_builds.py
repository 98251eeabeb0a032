"""The engine alone, built for Arm and by clang, gives the bits of this machine's scalar kernels."""

import os
import platform
import shutil
import subprocess

import pytest

from support import TESTS, best_kernels

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds start at x86")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def build(folder, *options, **environment):
    need("meson", "ninja")
    setup = ["meson", "setup", folder, TESTS.parent, "-Dpython=false", "-Dwerror=true", *options]
    for command in (setup, ["ninja", "-C", folder]):
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert done.returncode == 0, done.stdout[-3000:]
    return folder / "checksums"


def checksums(*command, isa):
    environment = os.environ | {"LLAMACY_ISA": isa}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def by_clang(tmp_path_factory):
    need("clang")
    return build(tmp_path_factory.mktemp("clang"), f"-Dkernels={best_kernels()}", CC="clang")


@pytest.fixture(scope="module")
def expected(by_clang):
    lines = checksums(by_clang, 150, 512, 1, isa="scalar")
    assert len(set(lines)) == len(lines) > 3
    return lines


def test_clang(by_clang, expected):
    assert checksums(by_clang, 150, 7, 3, isa="") == expected


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build(tmp_path_factory.mktemp("arm"), "--cross-file", TESTS / "native" / "aarch64.ini")


@pytest.mark.parametrize(
    ("n_ubatch", "n_threads"),
    [
        (47, 2),
        pytest.param(2, 1, marks=pytest.mark.slow),
        pytest.param(1, 2, marks=pytest.mark.slow),
    ],
)
def test_arm(for_arm, expected, n_ubatch, n_threads):
    command = ["qemu-aarch64", "-cpu", "max", for_arm, 150, n_ubatch, n_threads]
    assert checksums(*command, isa="neon") == expected


@pytest.mark.parametrize(
    ("emulator", "cpu", "program"),
    [("qemu-x86_64", "Nehalem", "by_clang"), ("qemu-aarch64", "cortex-a53", "for_arm")],
)
def test_an_old_processor_gets_the_scalar_kernels(request, by_clang, emulator, cpu, program):
    need(emulator)
    few_tokens = [3, 512, 2]  # emulated scalar code is slow
    command = [emulator, "-cpu", cpu, request.getfixturevalue(program), *few_tokens]
    assert checksums(*command, isa="") == checksums(by_clang, *few_tokens, isa="scalar")
