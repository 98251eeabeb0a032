"""A short run of each fuzzer, with sanitizers where they can be built."""

import re
import shutil
import subprocess
import sys

import pytest

from fuzz import parsers
from support import TESTS

RUNS = {
    "models": 300,
    "state": 1000,
    "adapters": 300,
    "checkpoints": 200,
    "calls": 60,
    "threads": 30,
    "engine": 15,
}


def test_nothing_is_found(tmp_path):
    """One test, so that each build is made once."""
    can_build = sys.platform == "linux" and all(
        map(shutil.which, ("gcc", "meson", "ninja", "cython"))
    )
    for target, count in RUNS.items():
        sanitizer = "thread" if target in ("threads", "engine") else "address"
        options = ["--sanitizer", sanitizer] * can_build
        command = [sys.executable, "-m", "fuzz", target, tmp_path, "--count", str(count), *options]
        done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        # A fuzzer whose inputs are all refused, or all accepted, has stopped testing anything.
        assert 10 < int(re.search(r"(\d+)% accepted", done.stdout)[1]) < 90


@pytest.mark.parametrize("name", parsers.TARGETS)
def test_the_guided_targets_take_their_seeds_and_parts_of_them(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMACY_CACHE", "cache")
    target = parsers.TARGETS[name]()
    assert len(target.seeds) > 2
    for seed in target.seeds:
        for length in (len(seed), len(seed) // 2, 0):
            target.run(seed[:length])
