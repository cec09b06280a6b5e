"""Real `fedra` processes, and ways to watch and disturb them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time

from click.testing import CliRunner

import fedra as fd
from fedra.cli import main
from fedra.executors.remote.addresses import Address
from fedra.runtime import background
from fedra.worker.serving import status_of
from tests.support import forks
from tests.support.isolation import isolated

FEDRA = [sys.executable, "-m", "fedra"]
_FEDRA_WITH_PID = "import os; print(os.getpid(), flush=True); import fedra.__main__"


class Worker:
    """A forked `fedra worker` that listens on a free port, unless it is told to dial.

    `pid` is the worker's own. `process` is its stand-in, which has its pipes and its exit status.
    """

    script = _FEDRA_WITH_PID

    def __init__(self, *arguments):
        self.arguments = list(map(str, arguments))
        self._address = "127.0.0.1:0"
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed on exit
        self.start()

    def start(self):
        """Starts it, on the port that it had before. Does not wait for it."""
        listen = [] if "--connect" in self.arguments else ["--listen", self._address]
        arguments = ["worker", "--until-stdin-closes", *listen, *self.arguments]
        self.process = subprocess.Popen(
            [forks.python(), "-c", self.script, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.pid = int(self.process.stdout.readline())
        self._is_ready = False

    def ready(self):
        if not self._is_ready:
            line = self.process.stdout.readline()
            assert line.startswith(("listening on ", "dialling ")), self.log
            self._address, self._is_ready = line.split()[-1], True
        return self

    @property
    def address(self):
        return self.ready()._address

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def status(self):
        return status(self.address)

    def send_signal(self, number):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def reload(self):
        """Sends SIGHUP, and says whether the worker has taken up its files."""
        self.ready()
        start = len(self.log)
        self.send_signal(signal.SIGHUP)
        wait_until(lambda: re.search("[Rr]eloaded", self.log[start:]))
        return "Reloaded" in self.log[start:]

    def kill(self):
        with self.process:
            self.send_signal(signal.SIGKILL)

    def restart(self):
        self.kill()
        self.start()
        self.ready()

    @contextlib.contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._log.close()


class Relay:
    """Forwards TCP connections to an address, until it is told to cut them.

    `rate` limits each direction to that many bytes a second.
    """

    def __init__(self, target, rate=None):
        self._target, self._rate = target, rate
        self._server = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            _hang_up(self._sockets.pop())

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._server.accept()
                try:
                    far = self._connect(near)
                except OSError:
                    near.close()
                    continue
                # This comes first, because a pump or a cut may close either end at once.
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_pump, args=(*ends, self._rate), daemon=True).start()

    def _connect(self, near):
        return connect_to(self._target)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _hang_up(self._server)
        self.cut()


def connect_to(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)))


def _pump(source, target, rate):
    with contextlib.suppress(OSError):
        while data := source.recv(2**11 if rate else 2**16):
            if rate:
                time.sleep(len(data) / rate)
            target.sendall(data)
    _hang_up(target)


def _hang_up(end):
    with end, contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def forked_workers(n, **options):
    """`fd.launch_workers`, without the wait for TensorFlow."""
    with contextlib.ExitStack() as stack:
        with forks.as_executable():
            addresses = stack.enter_context(fd.launch_workers(n, **options))
        yield addresses


def status(address):
    return background.wait(status_of(Address.parse(address), None, timeout=30))


def run_command(*arguments):
    """Runs `fedra` in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def wait_until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)


@contextlib.contextmanager
def python_process(code, *arguments, is_forked=False, is_isolated=False, **options):
    """A script in a new process. It is a file, so that AutoGraph can read its source."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(textwrap.dedent(code))
        script.flush()
        assert not (is_forked and is_isolated), "A fork would have the fork server's network."
        command = [
            forks.python() if is_forked else sys.executable,
            "-P",
            script.name,
            *map(str, arguments),
        ]
        command = isolated(command) if is_isolated else command
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()


def run_python(code, *arguments, **options):
    """What a script prints."""
    with python_process(code, *arguments, stderr=subprocess.PIPE, **options) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()
