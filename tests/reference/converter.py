"""Running llama.cpp's converter, each time in a fork of a process that has imported PyTorch."""

import multiprocessing
import os
import runpy
import sys

import pytest

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch", "transformers.models.auto.tokenization_auto"])


def _run(script, arguments, log):
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")


def llama_cpp_convert(folder, path):
    """Converts a folder with the convert_hf_to_gguf.py that LLAMACY_TEST_CONVERTER names."""
    if not (script := os.environ.get("LLAMACY_TEST_CONVERTER")):
        pytest.skip("LLAMACY_TEST_CONVERTER is not set")
    arguments = [str(folder), "--outfile", str(path), "--outtype", "f32"]
    log = path.with_suffix(".log")
    process = _PROCESSES.Process(target=_run, args=(script, arguments, log))
    process.start()
    process.join()
    assert process.exitcode == 0, log.read_text()[-2000:]
    return path
