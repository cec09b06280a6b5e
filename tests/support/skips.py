"""Options that let a second run of pytest make up for the tests that a first one skipped.

`--list-skips=FILE` writes their ids, which `pytest @FILE` runs. With `--no-skips`, a run fails
if it skips any test.
"""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--list-skips", metavar="FILE", type=Path, help="write skipped tests' ids")
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_configure(config):
    is_xdist_worker = hasattr(config, "workerinput")  # Its reports go to the main process.
    if not is_xdist_worker:
        config.pluginmanager.register(_Skips(config.option.list_skips, config.option.no_skips))


class _Skips:
    def __init__(self, listing, are_forbidden):
        self._listing, self._are_forbidden = listing, are_forbidden
        self._reasons = {}

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            self._reasons[report.nodeid] = report.longrepr[-1]

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_sessionfinish(self, session):
        if self._listing:
            self._listing.parent.mkdir(parents=True, exist_ok=True)
            self._listing.write_text("".join(f"{test}\n" for test in sorted(self._reasons)))
        if self._are_forbidden and self._reasons:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._are_forbidden and self._reasons:
            terminalreporter.section("these tests had to run, but were skipped", red=True)
            for test, reason in sorted(self._reasons.items()):
                terminalreporter.line(f"{test}: {reason}")
