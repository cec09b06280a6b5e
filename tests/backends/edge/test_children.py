"""The pool of child processes, with an engine that needs only NumPy."""

import os
import signal
import sys
from multiprocessing.connection import Connection

import numpy as np
import pytest

from fedra.backends import Cancellation
from fedra.backends.edge.isolated import engines

ENGINE = """
import os, numpy
def load(model):
    return lambda arguments: [arguments[0] * 2, numpy.array(os.getpid())]
"""


@pytest.fixture
def double(tmp_path):
    """Gives twice a number, and the process that worked it out."""
    (tmp_path / "double_engine.py").write_text(ENGINE)
    executable = engines.Engine(str(tmp_path / "double"), sys.executable, True, "{}").load(b"")
    return lambda x: [result.item() for result in executable([np.array(x)], Cancellation())]


def test_the_answer_to_an_interrupted_call_does_not_reach_the_next(double, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "poll", lambda *_: signal.default_int_handler(0, None))
        with pytest.raises(KeyboardInterrupt):
            double(1)
    assert double(5)[0] == 10


def test_a_child_that_died_while_idle_is_replaced(double):
    child = double(1)[1]
    os.kill(child, signal.SIGKILL)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert double(5)[0] == 10
