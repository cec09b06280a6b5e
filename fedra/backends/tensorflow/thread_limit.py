"""Limits the threads that TensorFlow's ops use for one calling thread, on a driver or a worker.

TensorFlow's Python API can set that only for a whole process, and only before its first op. So this
calls a C++ function by its mangled name, which a release may change. pyproject.toml bounds the
version, and tests/backends/tensorflow/test_thread_limit.py fails if the function is gone.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

_LIBRARY = "libtensorflow_framework.so.2"
# void tensorflow::SetPerThreadMaxParallelism(int)
_SETTER = "_ZN10tensorflow26SetPerThreadMaxParallelismEi"
_UNLIMITED = 10**6


def limit_threads(count: int | None) -> None:
    """Lets each op that this thread runs use at most `count` threads, or any number for None.

    If TensorFlow lacks the function, this does nothing. Shards are then slower, but still right.
    """
    if (setter := _function_named(_SETTER)) is not None:
        setter(count or _UNLIMITED)


@functools.cache
def _function_named(symbol: str) -> Callable[..., int] | None:
    try:
        return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), _LIBRARY)))[symbol]
    except (OSError, AttributeError):
        return None
