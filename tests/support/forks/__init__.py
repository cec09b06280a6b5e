"""A `python` that starts at once, because it is forked from a process that has imported TensorFlow.

Each fork is a real process, with its own arguments, folder, environment and descriptors. But forks
share a hash seed and the server's network, and it is too late for them to affect how TensorFlow is
imported. A test of such things needs a fresh process.
"""

import atexit
import contextlib
import functools
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_HERE = Path(__file__).parent
_REAL_PYTHON = sys.executable
_cleanup = contextlib.ExitStack()
atexit.register(_cleanup.close)


@functools.cache
def python():
    """The path of the command, which has a `fedra` beside it. Starts the server on first use."""
    folder = Path(_cleanup.enter_context(tempfile.TemporaryDirectory()))
    address, command = folder / "socket", folder / "python"
    _write_script(command, _REAL_PYTHON, "-I", "-S", _HERE / "stand_in.py", address)
    _write_script(folder / "fedra", command, Path(_REAL_PYTHON).with_name("fedra"))
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [_REAL_PYTHON, "-P", _HERE / "server.py", str(listener.fileno()), command],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    _cleanup.enter_context(server)
    return command


def as_executable():
    """Within this context, Fedra's own child processes are forks too."""
    return mock.patch.object(sys, "executable", str(python()))


def _write_script(path, *command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o700)
