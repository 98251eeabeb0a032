"""When memory runs out: MemoryError, no leak, and nothing lost."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="replaces glibc's allocator")
def test_each_allocation_fails_in_turn(tmp_path):
    here, library = Path(__file__).parent, tmp_path / "failing.so"
    flags = ["-O1", "-shared", "-fPIC", "-fno-builtin", "-Wall", "-Werror"]
    subprocess.run(["cc", *flags, here / "failing_allocator.c", "-o", library, "-ldl"], check=True)
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            here / "allocation_faults.py",
        ],
        capture_output=True,
        text=True,
        env=os.environ | {"LD_PRELOAD": str(library)},
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert re.search(r"\b27 passed", done.stdout)
