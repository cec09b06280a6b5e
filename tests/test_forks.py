"""The forked `python` that other tests rely on behaves as the real one does."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import forks
from tests.support.workers import python_process, run_python, wait_until

REPORT = """
import atexit, os, sys
atexit.register(print, "goodbye", file=sys.stderr)
print(__name__, sys.argv, os.getcwd(), os.environ["COLOUR"], os.read(int(sys.argv[1]), 9))
"""


@pytest.mark.parametrize("start", [["report.py"], ["-m", "report"], ["-P", "-c", REPORT], ["-"]])
def test_it_gets_its_arguments_folder_environment_and_descriptors(start, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)

    def outcome(python):
        with (tmp_path / "report.py").open() as file:
            done = subprocess.run(
                [python, *start, str(file.fileno())],
                input=REPORT,
                cwd=tmp_path,
                env=os.environ | {"COLOUR": "red"},
                pass_fds=[file.fileno()],
                capture_output=True,
                text=True,
                check=True,
            )
        return done.stdout, done.stderr

    assert outcome(forks.python()) == outcome(sys.executable)


@pytest.mark.parametrize(
    ("code", "status"),
    [("1 / 0", 1), ("raise SystemExit(3)", 3), ("import os; os.kill(os.getpid(), 9)", -9)],
)
def test_it_ends_with_the_status_of_the_fork(code, status):
    with python_process(code, is_forked=True) as process:
        assert process.wait() == status


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_fork(ending):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with python_process(code, is_forked=True) as process:
        fork = psutil.Process(int(process.stdout.readline()))
        process.send_signal(ending)
        assert process.wait() == -ending
    wait_until(lambda: not fork.is_running())


def test_forks_draw_their_own_random_numbers():
    code = """
        import random, numpy as np, tensorflow as tf
        print(random.random(), np.random.rand(), float(tf.random.uniform([], dtype=tf.float64)))
    """
    assert len({n for _ in range(2) for n in run_python(code, is_forked=True).split()}) == 6
