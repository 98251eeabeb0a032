"""The engine alone, built for Arm and by clang, gives the bits of this machine's scalar kernels."""

import os
import platform
import shutil
import subprocess

import pytest

import llamacy

from support import TESTS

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
    only_the_best = f"-Dkernels={llamacy.cpu_info().isa}"
    return build(tmp_path_factory.mktemp("clang"), only_the_best, CC="clang")


@pytest.fixture(scope="module")
def expected(by_clang):
    lines = checksums(by_clang, 512, 1, isa="scalar")
    assert len(set(lines)) == len(lines) > 3
    return lines


def test_clang(by_clang, expected):
    assert checksums(by_clang, 7, 3, isa="") == expected


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build(tmp_path_factory.mktemp("arm"), "--cross-file", TESTS / "native" / "aarch64.ini")


@pytest.mark.parametrize(
    ("cpu", "n_ubatch", "n_threads", "isa"),
    [
        ("max", 47, 2, "neon"),
        pytest.param("max", 2, 1, "neon", marks=pytest.mark.slow),
        pytest.param("max", 1, 2, "neon", marks=pytest.mark.slow),
        # This processor has no dot product, so the scalar kernels must be chosen.
        pytest.param("cortex-a53", 512, 2, "", marks=pytest.mark.slow),
    ],
)
def test_arm(for_arm, expected, cpu, n_ubatch, n_threads, isa):
    assert checksums("qemu-aarch64", "-cpu", cpu, for_arm, n_ubatch, n_threads, isa=isa) == expected
