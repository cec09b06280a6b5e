"""Starts workers as child processes of the driver, for trials and tests on one machine."""

import collections
import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedra.cores import core_count
from fedra.errors import WorkerError
from fedra.paths import FilePath
from fedra.runtime.options import whole_number

Data = Mapping[str, FilePath | Sequence[FilePath]] | Sequence[Mapping[str, FilePath]]

# How the line starts that a worker prints when it is ready. Its address follows.
READY = "listening on "
_START_SECONDS = 300
_STOP_SECONDS = 10

_log = logging.getLogger("fedra.worker")


@contextlib.contextmanager
def launch_workers(
    n: int,
    *,
    data: Data | None = None,
    client_column: str | None = None,
    backends: str | Sequence[str] | None = None,
    state_dir: FilePath | None = None,
    arguments: Sequence[str] = (),
) -> Iterator[list[str]]:
    """Runs `n` workers on loopback within a `with` block, and gives their addresses.

    They stop when the block ends or this process does, even if it is killed.

    Args:
        n: How many.
        data: A mapping from a dataset's name to a list with a file for each worker, or to one file
            for all of them. Or a list with a mapping from name to file for each worker.
        client_column: The column that says which client a row belongs to.
        backends: The names in the workers' preference list.
        state_dir: A folder in which the workers keep their clients' state, for a later launch.
            They are then named worker-0, worker-1 and so on.
        arguments: More arguments for `fedra worker`, such as `["--release", "all"]`.
    """
    threads = max(1, core_count() // whole_number("n", n, least=1))
    shared = ["--threads", str(threads)]
    if client_column is not None:
        shared += ["--client-column", client_column]
    if backends is not None:
        shared += ["--backends", _names(backends)]
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(n))
        children = []
        for index, files in enumerate(_files_of_each(data or {}, n)):
            own = [f"--data={name}={os.fspath(path)}" for name, path in files.items()]
            if state_dir is not None:
                folder = Path(state_dir, str(index)).expanduser()
                own += [f"--name=worker-{index}", f"--state-dir={folder}"]
            children.append(stack.enter_context(_Child([*shared, *own, *arguments])))
        try:
            addresses = list(pool.map(_Child.address, children, timeout=_START_SECONDS))
        except TimeoutError:
            raise WorkerError(f"The workers did not start within {_START_SECONDS} s.") from None
        yield addresses


def _names(backends: str | Sequence[str]) -> str:
    names = [backends] if isinstance(backends, str) else backends
    if not all(isinstance(name, str) for name in names):
        raise TypeError("A worker is another process, so give its backends by name.")
    return ",".join(names)


def _files_of_each(data: Data, count: int) -> Sequence[Mapping[str, FilePath]]:
    """For each worker, a mapping from the names of its datasets to their files."""
    if isinstance(data, Mapping):
        lists = {
            name: [given] * count if isinstance(given, str | os.PathLike) else given
            for name, given in data.items()
        }
        if all(len(paths) == count for paths in lists.values()):
            return [{name: paths[index] for name, paths in lists.items()} for index in range(count)]
    elif len(data) == count and all(isinstance(files, Mapping) for files in data):
        return data
    raise ValueError(
        f"data needs a file for each of the {count} workers, as in {{'name': [file, ...]}}."
    )


class _Child(subprocess.Popen[str]):
    """A worker that stops when its standard input closes, as it does when this process dies."""

    def __init__(self, arguments: Sequence[str]) -> None:
        fixed = ["--listen", "127.0.0.1:0", "--until-stdin-closes", "--log-level", "warning"]
        super().__init__(
            [sys.executable, "-P", "-m", "fedra", "worker", *fixed, *arguments],
            # The child must find this very package, wherever the parent found it.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C in a notebook should cancel a call, not the workers.
        )
        self._last_lines: collections.deque[str] = collections.deque(maxlen=20)
        self._is_serving = False
        self._forwarder = threading.Thread(target=self._forward_log, daemon=True)
        self._forwarder.start()

    def address(self) -> str:
        """Waits until the worker is listening, and gives its address."""
        for line in self.stdout or ():
            if line.startswith(READY):
                self._is_serving = True
                return line.removeprefix(READY).strip()
        self._forwarder.join()
        raise WorkerError(
            "\n  ".join([f"A worker exited at once, with status {self.wait()}.", *self._last_lines])
        )

    def __exit__(self, *exception: object) -> None:
        assert self.stdin is not None
        self.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(_STOP_SECONDS if self._is_serving else 0)
        self.kill()
        self._forwarder.join(_STOP_SECONDS)
        super().__exit__(None, None, None)

    def _forward_log(self) -> None:
        for line in self.stderr or ():
            self._last_lines.append(line.rstrip())
            if self._is_serving:
                _log.warning("%s", line.rstrip())
