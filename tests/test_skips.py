"""CI runs the tests that `make test` skipped again, and fails if one is still skipped."""

import os
import subprocess
import sys
from pathlib import Path

MARKED = """
import os, pytest

NEEDS_EXTRA = pytest.mark.skipif("EXTRA" not in os.environ, reason="no extra")

@pytest.mark.parametrize("name", ["core", pytest.param("an extra", marks=NEEDS_EXTRA)])
def test_needs(name): ...

@pytest.mark.xfail
def test_fails_as_expected():
    assert False
"""
WHOLE_MODULE = """
import os, pytest

if "LIBRARY" not in os.environ:
    pytest.skip("no library", allow_module_level=True)

def test_library(): ...
"""


def run_pytest(folder, *arguments, **variables):
    variables |= {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "tests.support.skips,xdist.plugin",
    }
    return subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_second_run_takes_just_the_skipped_tests_and_may_skip_none(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    (tmp_path / "test_whole.py").write_text(WHOLE_MODULE)

    assert run_pytest(tmp_path, "--numprocesses=1", "--list-skips=build/skipped").returncode == 0
    listed = (tmp_path / "build" / "skipped").read_text().splitlines()
    assert listed == ["test_marked.py::test_needs[an extra]", "test_whole.py"]

    incomplete = run_pytest(tmp_path, "--no-skips", "@build/skipped", EXTRA="1")
    assert incomplete.returncode == 1
    assert "test_whole.py: Skipped: no library" in incomplete.stdout

    complete = run_pytest(tmp_path, "--no-skips", "@build/skipped", EXTRA="1", LIBRARY="1")
    assert complete.returncode == 0
    assert " 2 passed in " in complete.stdout
