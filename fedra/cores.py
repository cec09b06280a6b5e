"""How many CPU cores this process has, and how many one op may use, on a driver or a worker."""

import contextvars
import os

# How many threads one op may use. Shards of clients that run in parallel lower it, so that they do
# not compete for the same cores.
threads_per_op = contextvars.ContextVar[int | None]("threads per op", default=None)


def core_count() -> int:
    """The cores that this process is allowed to run on, which may be fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
