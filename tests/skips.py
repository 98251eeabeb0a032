"""With --only-listed-skips, as in CI, a test that skips for any other reason fails the run."""

import re

import pytest

# Patterns for the reasons. Each is something that CI's machine may lack.
LISTED = (
    r"\S+ is not beside the checkout",
    "built without cuda",
    "it would take minutes on a software device",
    "Vulkan's validation layers do not watch this device",
    "NumPy itself needs AVX here, .*",
)


def pytest_addoption(parser):
    parser.addoption("--only-listed-skips", action="store_true", help="see tests/skips.py")


def pytest_configure(config):
    if config.getoption("--only-listed-skips") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Watcher())


class Watcher:
    def __init__(self):
        self.unlisted = []

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not any(re.fullmatch(pattern, reason) for pattern in LISTED):
                self.unlisted.append(f"{report.nodeid}: {reason}")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.unlisted:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for line in self.unlisted:
            terminalreporter.line(f"SKIPPED, AND NOT LISTED IN tests/skips.py: {line}", red=True)
