"""How the machine's cores are shared out."""

import contextvars
import os

# How many threads one op may use. Shards that run side by side lower it, so as not to fight.
threads_per_op = contextvars.ContextVar[int | None]("threads per op", default=None)


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
