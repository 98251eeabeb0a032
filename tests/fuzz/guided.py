"""Fuzz a parser with coverage guidance, over its Python and its C, under ASan and UBSan.

It needs atheris and clang. The corpus stays in the folder, so a later run goes on from it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris


def fuzz(arguments):
    os.environ |= {"LLAMACY_CACHE": "cache", "HF_HUB_OFFLINE": "1"}
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["llamacy"]):
        from fuzz import parsers

        target = parsers.TARGETS[arguments.target]()
    corpus = arguments.folder / arguments.target
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = {
        "max_total_time": arguments.seconds,
        "max_len": max(map(len, target.seeds)) + 256,
        "timeout": 60,
        "rss_limit_mb": 6000,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], *(f"-{k}={v}" for k, v in flags.items()), str(corpus)], target.run)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("gguf", "state", "packed", "replies"))
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--seconds", type=int, default=900)
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.built:
        return fuzz(arguments)

    from fuzz import sanitized

    arguments.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        sanitized.install(arguments.folder / "build", "guided", Path(scratch))
        environment = sanitized.environment(scratch, [f"{atheris.path()}/asan_with_fuzzer.so"])
        given = [arguments.target, arguments.folder, f"--seconds={arguments.seconds}", "--built"]
        command = sanitized.command("-m", "fuzz.guided", *given)
        return subprocess.run(command, env=environment, cwd=scratch).returncode


if __name__ == "__main__":
    sys.exit(main())
