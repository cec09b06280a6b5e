"""`tff.backends.native`, which chooses the driver's default runtime."""

import functools
import os

import fedra as fd
from fedra.compat import missing_names
from fedra.language import calling

__all__ = ["set_sync_local_cpp_execution_context"]
__getattr__ = missing_names.getattr_for(__name__)


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Sets the local runtime for calls outside all `with` blocks. `stream_structs` is ignored."""
    threads = max_concurrent_computation_calls if max_concurrent_computation_calls > 0 else None

    @functools.cache  # A forked process cannot use its parent's runtime, so it makes its own.
    def runtime(process: int) -> fd.Runtime:
        return fd.local(num_clients=default_num_clients or None, threads=threads)

    runtime(os.getpid())  # This reports a bad option now, and not in some later call.
    calling.install_default_runner(lambda: runtime(os.getpid()))
