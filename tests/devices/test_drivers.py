"""Drivers that are missing, that fail, or that are a stand-in."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llamacy

from support import TESTS, run_python


def built_with(platform):
    with pytest.raises(llamacy.BackendError) as refusal:
        llamacy.tensor.Backend("none")
    if f"{platform}:N" not in str(refusal.value):
        pytest.skip(f"built without {platform}")


@pytest.mark.parametrize("platform", ["cuda", "vulkan"])
def test_without_a_driver_the_cpu_still_runs(platform, tiny_path):
    built_with(platform)
    done = run_python(
        """
        import sys, llamacy
        shape = llamacy.Context(llamacy.Model(sys.argv[1])).decode([1]).logits.shape
        print(llamacy.devices(), shape)
        try:
            llamacy.Model(sys.argv[1], device=sys.argv[2])
        except llamacy.BackendError as error:
            print(str(error).split(":")[0].lower())
        print(llamacy.live_objects())
        """,
        tiny_path,
        platform,
        CUDA_VISIBLE_DEVICES="",
        VK_DRIVER_FILES=os.devnull,
        VK_ICD_FILENAMES=os.devnull,
    )
    assert done.stdout == f"['cpu'] (1, 261)\n{platform}\n{{}}\n", done.stderr


def test_a_forked_child_is_refused_the_device_and_keeps_the_cpu(device, tiny_path):
    done = run_python(
        """
        import os, sys, llamacy
        context = llamacy.Context(llamacy.Model(sys.argv[1], device=sys.argv[2]))
        if os.fork() == 0:
            for call in (lambda: context.decode([1]), lambda: llamacy.tensor.Backend(sys.argv[2])):
                try:
                    call()
                except llamacy.BackendError as error:
                    print("spawn" in str(error))
            context.model.close()
            print(llamacy.Context(llamacy.Model(sys.argv[1])).decode([1]).logits.shape, flush=True)
            os._exit(0)
        print(os.wait()[1], context.decode([1]).logits.shape)
        """,
        tiny_path,
        device,
    )
    assert done.stdout == "True\nTrue\n(1, 261)\n0 (1, 261)\n", done.stderr


def test_the_validation_layers_are_watching(device):
    if not device.startswith("vulkan") or not list(
        Path("/usr/share/vulkan").glob("*/*validation*")
    ):
        pytest.skip("Vulkan's validation layers do not watch this device")
    assert "VkLayer_khronos_validation" in Path("/proc/self/maps").read_text()


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment of a process whose CUDA driver runs the kernels on the CPU."""
    built_with("cuda")
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc or not shutil.which("g++"):
        pytest.skip("needs g++ and CUDA's headers")
    steps = subprocess.run(
        [nvcc, "--dryrun", "-c", "-x", "cu", os.devnull], capture_output=True, text=True
    )
    folder, own, source = (
        tmp_path_factory.mktemp("driver"),
        TESTS / "emulation/cuda",
        TESTS.parent / "csrc",
    )
    includes = (
        own,
        source / "backends/cuda",
        source,
        source / "backends/device/kernels",
        *re.findall('INCLUDES="-I(.*?)"', steps.stderr),
    )
    command = [
        "g++",
        "-std=c++17",
        "-O1",
        "-march=native",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-Wall",
        "-Werror",
    ]
    command += [f"-I{path}" for path in includes]
    command += ["-x", "c++", source / "backends/cuda/kernels.cu", *own.glob("*.cpp")]
    done = subprocess.run([*command, "-o", folder / "libcuda.so.1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}"}


def test_the_whole_suite_on_the_stand_in(stand_in):
    folder = Path(__file__).parent
    options = ["-q", "-p", "no:cacheprovider", "-m", "", "-k", "cuda"]
    # Each in a process of its own, because the faults need the device to be closed between tests.
    for files, least in (
        (folder.glob("test_device_[om]*.py"), 60),
        ([folder / "stand_in_faults.py"], 5),
    ):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *files],
            capture_output=True,
            text=True,
            env=os.environ | stand_in,
        )
        assert done.returncode == 0, done.stdout[-3000:]
        assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= least
