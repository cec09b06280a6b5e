"""Limits the threads that TensorFlow's ops use for one calling thread, on a driver or a worker.

TensorFlow's Python API can set that only for a whole process, and only before its first op. So this
uses two C++ symbols by their mangled names, which a release may change. pyproject.toml bounds the
version, and tests/backends/tensorflow/test_thread_limit.py fails if either is gone.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

_LIBRARY = "libtensorflow_framework.so.2"
# void tensorflow::SetPerThreadMaxParallelism(int)
_SETTER = "_ZN10tensorflow26SetPerThreadMaxParallelismEi"
# static bool tensorflow::LocalDevice::use_global_threadpool_
_SHARES_POOL = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
_UNLIMITED = 10**6

_opening = threading.Lock()
# It starts a thread only when none is idle, so it has about as many as there are shards.
_callers = ThreadPoolExecutor(_UNLIMITED, "fedra-onednn")


def limit_threads(count: int | None) -> None:
    """Lets each op that this thread runs use at most `count` threads, or any number for None.

    If TensorFlow lacks the function, this does nothing. Shards are then slower, but still right.
    """
    if (setter := _symbol_named(_SETTER)) is not None:
        setter(count or _UNLIMITED)


def open_session(graph: tf.Graph, config: Any, has_one_thread: bool) -> Any:
    """A session that uses the process's pool of threads, or else a pool of its own with only one.

    oneDNN ignores `limit_threads`, and spreads even a small product over its session's whole pool.
    """
    with _opening:
        symbol = _symbol_named(_SHARES_POOL) if has_one_thread else None
        if symbol is None:
            return tf.compat.v1.Session(graph=graph, config=config)
        config.intra_op_parallelism_threads = 1
        shares_pool = ctypes.cast(symbol, ctypes.POINTER(ctypes.c_bool)).contents
        before, shares_pool.value = shares_pool.value, False
        try:
            return tf.compat.v1.Session(graph=graph, config=config)
        finally:
            shares_pool.value = before


def call_with_one_thread(call: Callable[..., Any], *feeds: Any) -> Any:
    """Calls a session that has one thread, from a thread that calls no other kind of session.

    A thread keeps the oneDNN kernels that it has prepared, each divided for the pool that it had
    then. With those for a larger pool, all shards would queue for the session's one thread.
    """
    return _callers.submit(call, *feeds).result()


@functools.cache
def _symbol_named(symbol: str) -> Any:
    try:
        return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), _LIBRARY)))[symbol]
    except (OSError, AttributeError):
        return None
