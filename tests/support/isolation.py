"""Keeps libraries that contact outside hosts by default, such as Ray and OpenVINO, from doing so.

An isolated process has telemetry switched off. Given root and iproute2, it also has no network but
its own loopback, and all that it starts ends with it.

`isolated(command)` isolates one command. The line `pytestmark = pytest.mark.isolated` isolates a
test module: only a child pytest imports it, and each test function here reports how it went there.
"""

import ast
import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

NO_TELEMETRY = {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_INSIDE = "FEDRA_TESTS_ISOLATED"
_MARK = re.compile(r"(?m)^pytestmark = .*\bpytest\.mark\.isolated\b")
# The shell stays as process 1, since that process ignores signals and must reap orphans.
_NAMESPACES = [
    *("unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"),
    *("sh", "-c", 'ip link set dev lo up || exit; "$@"; exit', "isolated"),
]


@functools.cache
def can_cut_network():
    try:
        return not subprocess.run(
            [*_NAMESPACES, "true"], capture_output=True, check=False
        ).returncode
    except FileNotFoundError:
        return False


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(command):
    """The command line that runs `command` in isolation."""
    variables = [f"{name}={value}" for name, value in (NO_TELEMETRY | {_INSIDE: "1"}).items()]
    return ["env", *variables, *(_NAMESPACES if can_cut_network() else ()), *map(str, command)]


def pytest_configure(config):
    config.addinivalue_line("markers", "isolated: the module runs with no network but loopback")
    os.environ.update(NO_TELEMETRY)


def pytest_pycollect_makemodule(module_path, parent):
    if _INSIDE in os.environ or has_only_loopback() or not _MARK.search(module_path.read_text()):
        return None
    return _IsolatedModule.from_parent(parent, path=module_path)


class _IsolatedModule(pytest.File):
    def collect(self):
        for node in ast.parse(self.path.read_text()).body:
            name = getattr(node, "name", "")
            if name.startswith(("test", "Test")):
                test = _IsolatedTest.from_parent(self, name=name)
                test.add_marker(pytest.mark.timeout(0))  # The child times each test.
                yield test

    @functools.cached_property
    def outcome(self):
        """Runs the chosen tests. Gives the child's process, and the cases of its JUnit report."""
        chosen = [f"{self.path}::{item.name}" for item in self.session.items if item.parent is self]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder, "report.xml")
            options = [f"--junitxml={report}", f"--basetemp={folder}/tmp", "-pno:cacheprovider"]
            child = subprocess.run(
                isolated([sys.executable, "-m", "pytest", *options, *chosen]),
                cwd=self.config.rootpath,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
            return child, list(
                ElementTree.parse(report).iter("testcase") if report.exists() else ()
            )


class _IsolatedTest(pytest.Item):
    """Stands for a test function, with all its parameters."""

    def runtest(self):
        child, cases = self.parent.outcome
        own = [
            case
            for case in cases
            if self.name
            in (case.get("name").partition("[")[0], case.get("classname").split(".")[-1])
        ]
        failures = [
            f"{case.get('name')}\n{entry.text}"
            for case in own
            for entry in case
            if entry.tag in ("failure", "error")
        ]
        if failures:
            pytest.fail("\n\n".join(failures), pytrace=False)
        skips = [case.find("skipped") for case in own or cases]
        if cases and None not in skips:
            pytest.skip(skips[0].get("message"))
        if not own or child.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            pytest.fail(
                f"The isolated pytest did not see it through:\n{child.stdout}", pytrace=False
            )

    def reportinfo(self):
        return self.path, 0, self.name
