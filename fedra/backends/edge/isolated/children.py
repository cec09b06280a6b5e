"""Starts a child process of a driver or a worker, and exchanges messages with it.

A message is some JSON, followed by any number of byte strings.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

from fedra.errors import BackendError

Blob = bytes | memoryview


class ChildDiedError(BackendError):
    """The error for a child that crashed, or that was stopped for taking too long."""


class Child:
    """A child process that answers requests.

    Args:
        command: It gets the descriptor of a socket as one more argument, and must end when that
            socket is closed.
        shares_modules: Whether the child gets this process's `sys.path`.
    """

    def __init__(self, command: Sequence[str], shares_modules: bool) -> None:
        near, far = socket.socketpair()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed with the child
        self._shown = 0
        self._is_interrupted = False
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        if shares_modules:
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        with near, far:
            self._process = subprocess.Popen(
                [*command, str(far.fileno())],
                pass_fds=[far.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,  # A Ctrl-C is for the parent to handle.
            )
            self._connection = Connection(near.detach())
        self.close = weakref.finalize(self, _close, self._process, self._connection, self._output)

    def ask(
        self, request: dict[str, Any], blobs: Sequence[Blob] = (), timeout: float | None = None
    ) -> tuple[dict[str, Any], list[bytes]]:
        """Sends a request, and waits for the answer and the byte strings that come with it."""
        connection = self._connection
        try:
            for part in (json.dumps({**request, "blobs": len(blobs)}).encode(), *blobs):
                connection.send_bytes(part)
            if not connection.poll(timeout):
                self.close()
                raise ChildDiedError(f"its process gave no answer in {timeout:g} s")
            answer = json.loads(connection.recv_bytes())
            return answer, [connection.recv_bytes() for _ in range(answer.pop("blobs", 0))]
        except (EOFError, OSError):
            status, last_output = self._process.wait(), self.new_output()[-500:]
            self.close()
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise ChildDiedError(f"its process ended {how}", detail=last_output.strip()) from None
        except BaseException:
            self.close()  # After a Ctrl-C, its answer would be taken for the next request's.
            raise

    @property
    def is_alive(self) -> bool:
        return not self._is_interrupted and self._process.poll() is None

    def new_output(self) -> str:
        """What the child has printed since the last call of this method."""
        self._output.seek(self._shown)
        output = self._output.read()
        self._shown += len(output)
        return output.decode(errors="replace")

    def interrupt(self) -> None:
        """Kills the child, which makes an `ask` on another thread fail."""
        self._is_interrupted = True  # The process takes a moment to end.
        self._process.kill()


def _close(process: subprocess.Popen[bytes], connection: Connection, output: IO[bytes]) -> None:
    process.kill()
    process.wait()
    connection.close()
    output.close()
