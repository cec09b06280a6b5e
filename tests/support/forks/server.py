"""`server.py DESCRIPTOR PYTHON` imports TensorFlow, and forks for each stand-in that connects.

It runs no op and opens no channel, since their threads would be missing in a fork. It ends when its
standard input closes.
"""

import contextlib
import fcntl
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path

import grpc  # noqa: F401 - most forks need it
import numpy as np

from fedra.backends.tensorflow.importing import keep_tensorflow_alone


def accept_in_a_fork(listener):
    """Returns only in the forks, each with its own connection."""
    signal.signal(signal.SIGCHLD, reap)
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def watch(child, connection, signals):
    """Passes the stand-in's signals to the child, and the child's exit status back."""

    def pass_on():
        with contextlib.suppress(OSError):
            for number in signals:
                os.kill(child, int(number))
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=pass_on, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % status)
    os._exit(0)


def renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for each, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)


def interpret(arguments):
    """Does what `python [-P] (-m MODULE | -c CODE | - | FILE) ...` does."""
    has_safe_path = arguments[0] == "-P"
    first, *rest = arguments[has_safe_path:]
    target = rest.pop(0) if first in ("-m", "-c") else first
    sys.argv = [first, *rest]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if not has_safe_path:
        sys.path.insert(0, "" if first.startswith("-") else str(Path(first).resolve().parent))
    if first == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif first in ("-c", "-"):
        exec(target if first == "-c" else sys.stdin.read(), {"__name__": "__main__"})
    else:
        runpy.run_path(target, run_name="__main__")


def main(listener, python):
    keep_tensorflow_alone()
    importlib.import_module("tensorflow")
    with accept_in_a_fork(socket.socket(fileno=int(listener))) as connection:
        descriptors = socket.recv_fds(connection, 1, 64)[1]
        with connection.makefile("rb") as lines:
            arguments, folder, environment, numbers = json.loads(lines.readline())
            if child := os.fork():
                watch(child, connection, lines)
    renumber(descriptors, numbers)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    np.random.seed()  # Python seeds only its own generator again
    sys.executable = python
    interpret(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
