"""Check that this machine gives the right results, and write a report to attach to a bug."""

import argparse
import platform
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import llamacy
from llamacy import _native
from llamacy._support import arguments as checks
from llamacy._support.cpu import allowed_cpus, available_memory, count_cores, processor_name
from llamacy._support.files import replacing, writable
from llamacy.selftest import speed
from llamacy.selftest.checks import CASES, DEVICE_TOLERANCE, Case, kernel_set
from llamacy.tensor import Backend


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--speed", action="store_true", help="also time each number of threads, and each device")
    add("--device", nargs="*", help="the devices to try, perhaps none (default: all)")
    add(
        "-o",
        "--output",
        default="llamacy-selftest.txt",
        help="the report's file, or - for none (default: %(default)s)",
    )


class _Report:
    """Lines that are printed and saved as they come, so that a crash leaves those before it."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.lines: list[str] = []
        self.n_failures = 0
        self.untried: list[str] = []  # the devices that would not open

    def add(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)
        self.save("The test was cut short here.")

    def save(self, ending: str) -> None:
        if self.path:
            with replacing(self.path) as partial_path:
                partial_path.write_text("\n".join([*self.lines, "", ending, ""]), "utf-8")

    def verdict(self) -> str:
        if self.n_failures:
            return f"{self.n_failures} check{'s' * (self.n_failures > 1)} FAILED"
        if self.untried:
            return f"All that ran is well, but {' and '.join(self.untried)} could not be tried."
        return "All is well."

    def check(self, what: str, paths: dict[Case, Path], fault: Callable[[Case, Path], str]) -> None:
        """Reports each case for which `fault` returns a message, or raises."""
        faults = []
        for case, path in paths.items():
            try:
                found = fault(case, path)
            except (llamacy.LlamacyError, MemoryError) as error:
                found = f"{type(error).__name__}: {error}"
            faults += [f"    {case.name}: {found}"] if found else []
        self.n_failures += len(faults)
        verdict = "FAILED" if faults else "ok"
        self.add(
            "\n".join([f"{what:26}{len(paths) - len(faults)} of {len(paths)} {verdict}", *faults])
        )


def _describe_machine(report: _Report) -> None:
    n_cores, n_fast, n_sockets = count_cores()
    report.add(
        f"llamacy {llamacy.__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    )
    platforms = ", ".join(_native.platform_names()) or "none"
    report.add(f"Built by {_native.COMPILER}; GPU backends: {platforms}")
    report.add(f"System: {platform.platform()}; {available_memory() / 1e9:.1f} GB available")
    report.add(f"Processor: {processor_name()}")
    report.add(
        f"Cores: {n_cores}; for performance: {n_fast}; sockets: {n_sockets}; "
        f"hardware threads: {len(allowed_cpus())}"
    )
    cpu = llamacy.cpu_info()
    report.add(f"By default: kernel set {cpu.isa}, threads {cpu.n_threads}")


def _describe_device(report: _Report, name: str) -> None:
    with Backend(name) as backend:
        report.add(f"{name}: {backend.description}")


def _find_devices(report: _Report) -> list[str]:
    """Returns the devices that open, and reports why any other, or a whole backend, does not."""
    listed, usable = llamacy.devices()[1:], []
    absent = [first for name in _native.platform_names() if (first := f"{name}:0") not in listed]
    for name in listed + absent:
        try:
            _describe_device(report, name)
            usable.append(name)
        except (llamacy.BackendError, MemoryError) as error:
            report.add(f"{name} cannot be used: {error}")
            report.untried.append(name)
            # Only a listed device fails, since a build may have backends that the machine lacks.
            report.n_failures += name in listed
    return usable


def _wrong_hash(n_threads: int, case: Case, path: Path) -> str:
    actual = case.actual_digest(path, n_threads)
    return "" if actual == case.digest else f"the hash is {actual}, and should be {case.digest}"


def _too_far(device: str, case: Case, path: Path) -> str:
    error = case.device_error(path, device)
    return "" if error <= DEVICE_TOLERANCE else f"the logits are off by {error:.1%}"


def _check(report: _Report, folder: Path, devices: list[str]) -> None:
    paths, cpu = {case: case.write(folder) for case in CASES}, llamacy.cpu_info()
    report.add("\nThe stored hashes")
    for name in cpu.available:
        with kernel_set(name):
            report.check(name, paths, partial(_wrong_hash, cpu.n_threads))
    for count in (1, max(len(allowed_cpus()), 3)):
        report.check(f"{cpu.isa}, threads: {count}", paths, partial(_wrong_hash, count))
    if devices:
        report.add(f"\nWithin {DEVICE_TOLERANCE:.0%} of the CPU")
    for device in devices:
        report.check(device, paths, partial(_too_far, device))


def _time(report: _Report, folder: Path, devices: list[str]) -> None:
    report.add(f"\nSpeed on {speed.DESCRIPTION}")
    report.add(f"{'':12}{'prompt':>10}{'generation':>12}{'waiting':>9}{'weights':>9}{'memory':>8}")
    report.add(f"{'':12}{'tokens/s':>10}{'tokens/s':>12}{'':9}{'GB/s':>9}{'GB/s':>8}")
    for name, timing in speed.timings(folder, devices):
        waiting, most = ("", "")
        if timing.bandwidth:
            waiting, most = f"{timing.waiting:.0%}", f"{timing.bandwidth / 1e9:.1f}"
        rates = f"{timing.prompt:10.1f}{timing.generation:12.1f}"
        report.add(f"{name:12}{rates}{waiting:>9}{timing.reading / 1e9:9.1f}{most:>8}".rstrip())


def execute(arguments: argparse.Namespace) -> None:
    report = _Report(None if arguments.output == "-" else writable(checks.path(arguments.output)))
    try:
        _describe_machine(report)
        # A wrong name is no fault of the machine's, so it stops the test.
        for name in arguments.device or ():
            _describe_device(report, name)
        devices = _find_devices(report) if arguments.device is None else arguments.device
        with tempfile.TemporaryDirectory() as folder:
            _check(report, Path(folder), devices)
            if arguments.speed:
                _time(report, Path(folder), devices)
    except BaseException as error:
        report.save(f"Stopped by {type(error).__name__}: {error}".removesuffix(": "))
        raise
    verdict = report.verdict()
    report.save(verdict)
    print(f"\n{verdict}")
    if report.n_failures:
        attachment = report.path or "its output"
        raise llamacy.LlamacyError(f"the self-test failed; attach {attachment} to a bug report")
    if report.path:
        print(f"llamacy: the report is in {report.path}", file=sys.stderr)
