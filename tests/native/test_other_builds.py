"""The engine alone, built by clang and for other machines, gives the stored checksums."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from support import ISAS, TESTS, best_kernels

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-builds start at x86")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def build(folder, *options, **environment):
    need("meson", "ninja")
    setup = ["meson", "setup", folder, TESTS.parent, "-Dpython=false", "-Dwerror=true", *options]
    # Zig leaves an object file wherever Meson asks for its linker's version.
    where = {"cwd": folder.parent, "env": os.environ | environment}
    for command in (setup, ["ninja", "-C", folder]):
        done = subprocess.run(command, capture_output=True, text=True, **where)
        assert done.returncode == 0, done.stdout[-3000:]
    assert "warning" not in done.stdout, done.stdout[-3000:]
    return folder / "checksums"


def checksums(*command, isa, **more):
    environment = os.environ | {"LLAMACY_ISA": isa} | more
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.fixture(scope="module")
def by_clang(tmp_path_factory):
    need("clang")
    return build(tmp_path_factory.mktemp("clang"), f"-Dkernels={best_kernels()}", CC="clang")


@pytest.fixture(scope="module")
def expected():
    return (TESTS / "golden" / "checksums.txt").read_text().splitlines()


def test_clang(by_clang, expected):
    assert len(set(expected)) == len(expected) > 3
    assert checksums(by_clang, 150, 512, 1, isa="scalar") == expected
    assert checksums(by_clang, 150, 7, 3, isa="") == expected


def test_avx_vnni(tmp_path, expected):
    """The real set is only compiled, unless this processor has it."""
    if not os.path.exists("/usr/include/simde"):
        pytest.skip("needs SIMDe")
    program = build(tmp_path, "-Dkernels=avxvnni", "-Demulation=enabled")
    for isa in ["avxvnni-emulated"] + ["avxvnni"] * ("avxvnni" in ISAS):
        for n_ubatch in (1, 7, 47):
            assert checksums(program, 150, n_ubatch, 2, isa=isa) == expected


def build_with_zig(folder, target, system, processor, kernels):
    """Zig's `cc` is clang, with the headers of other systems."""
    pytest.importorskip("ziglang")
    zig = [sys.executable, "-m", "ziglang"]
    compiler = [sys.executable, str(TESTS / "native" / "zig_cc.py"), "-target", target]
    (folder / "cross.ini").write_text(
        f"[binaries]\nc = {compiler}\nar = {[*zig, 'ar']}\n"
        f"[host_machine]\nsystem = '{system}'\nendian = 'little'\n"
        f"cpu_family = '{processor}'\ncpu = '{processor}'\n"
    )
    return build(folder / "build", "--cross-file", folder / "cross.ini", f"-Dkernels={kernels}")


@pytest.mark.parametrize(
    ("target", "name"), [("x86_64-windows-gnu", "os_windows.c"), ("aarch64-macos", "os_posix.c")]
)
def test_the_layer_of_another_system_compiles(tmp_path, target, name):
    """Whole builds are slow tests, since Zig first builds each system's libraries."""
    pytest.importorskip("ziglang")
    source = TESTS.parent / "csrc"
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-c"]
    command += ["-Wall", "-Wextra", "-Werror", f"-I{source}", f"-I{source}/include"]
    subprocess.run([*command, source / "base" / name, "-o", tmp_path / "o"], check=True)


@pytest.mark.slow
def test_windows(tmp_path, expected):
    need("wine")
    kernels = "scalar,avx2,avxvnni,avx512bw,avx512"
    program = build_with_zig(tmp_path, "x86_64-windows-gnu", "windows", "x86_64", kernels)
    quiet = {"WINEDEBUG": "-all", "WINEPREFIX": str(tmp_path / "wine")}
    subprocess.run(["wineboot", "--init"], env=os.environ | quiet, capture_output=True)
    for isa in set(kernels.split(",")) & set(ISAS):
        assert checksums("wine", f"{program}.exe", 150, 47, 3, isa=isa, **quiet) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "kernels"), [("aarch64", "neon,i8mm"), ("x86_64", "avx2,avxvnni,avx512bw,avx512")]
)
def test_macos_links(tmp_path, processor, kernels):
    program = build_with_zig(tmp_path, f"{processor}-macos", "darwin", processor, kernels)
    assert program.read_bytes().startswith(b"\xcf\xfa\xed\xfe")  # Mach-O


QEMU_ARM = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


@pytest.fixture(scope="module")
def for_arm(tmp_path_factory):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    return build(tmp_path_factory.mktemp("arm"), "--cross-file", TESTS / "native" / "aarch64.ini")


@pytest.mark.parametrize(
    ("isa", "n_ubatch", "n_threads"),
    [
        ("neon", 47, 2),
        ("i8mm", 47, 2),
        pytest.param("neon", 2, 1, marks=pytest.mark.slow),
        pytest.param("i8mm", 1, 2, marks=pytest.mark.slow),
    ],
)
def test_arm(for_arm, expected, isa, n_ubatch, n_threads):
    command = [*QEMU_ARM, "-cpu", "max", for_arm, 150, n_ubatch, n_threads]
    assert checksums(*command, isa=isa) == expected


@pytest.mark.parametrize(
    ("emulator", "cpu", "program"),
    [(["qemu-x86_64"], "Nehalem", "by_clang"), (QEMU_ARM, "cortex-a53", "for_arm")],
)
def test_an_old_processor_gets_the_scalar_kernels(request, by_clang, emulator, cpu, program):
    need(emulator[0])
    few_tokens = [3, 512, 2]  # emulated scalar code is slow
    command = [*emulator, "-cpu", cpu, request.getfixturevalue(program), *few_tokens]
    assert checksums(*command, isa="") == checksums(by_clang, *few_tokens, isa="scalar")
