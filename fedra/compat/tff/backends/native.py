"""`tff.backends.native`."""

import functools
import os

import fedra as fd
from fedra.compat import uncovered
from fedra.language import calling

__all__ = ["set_sync_local_cpp_execution_context"]
__getattr__ = uncovered.pointing_to_fedra(__name__)


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Sets the local runtime that calls use outside all `with` blocks. Nothing is streamed."""
    threads = max_concurrent_computation_calls if max_concurrent_computation_calls > 0 else None

    @functools.cache
    def runtime(process: int) -> fd.Runtime:
        return fd.local(num_clients=default_num_clients or None, threads=threads)

    runtime(os.getpid())  # A bad option is an error now, not in some later call.
    calling.install_default_runner(lambda: runtime(os.getpid()))
