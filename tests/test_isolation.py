"""The isolation that other tests rely on."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.isolation import can_cut_network, isolated


def test_a_command_has_telemetry_off_and_keeps_its_status():
    command = isolated(["sh", "-c", "echo $RAY_USAGE_STATS_ENABLED; exit 3"])
    done = subprocess.run(
        command, env={"PATH": os.environ["PATH"]}, capture_output=True, check=False
    )
    assert (done.stdout, done.returncode) == (b"0\n", 3)


@pytest.mark.skipif(not can_cut_network(), reason="needs root and iproute2")
def test_a_command_has_loopback_and_nothing_else():
    lines = subprocess.check_output(isolated(["ip", "-brief", "link", "show", "up"]), text=True)
    assert [line.split()[0] for line in lines.splitlines()] == ["lo"]


def test_a_marked_module_runs_in_isolation_and_reports_each_test(tmp_path):
    module = """
        import os, pytest
        from tests.support.isolation import can_cut_network, has_only_loopback

        pytestmark = pytest.mark.isolated
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert has_only_loopback() or not can_cut_network()

        def test_passes():
            pass

        def test_fails():
            assert 2 + 2 == 5, "arithmetic"

        def test_skips():
            pytest.skip()
    """
    (tmp_path / "test_inner.py").write_text(textwrap.dedent(module))
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path,
        env=os.environ | variables | {"PYTEST_PLUGINS": "tests.support.isolation"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "1 failed, 1 passed, 1 skipped" in done.stdout
    assert "arithmetic" in done.stdout
