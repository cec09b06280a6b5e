"""The one event loop on which all runtimes work, so that a caller needs none of its own."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD_NAME = "fedra-loop"
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def wait(work: Coroutine[Any, Any, T]) -> T:
    """Blocks until the work is done. An interrupt cancels it."""
    if threading.current_thread().name == _THREAD_NAME:
        work.close()
        raise RuntimeError("An executor cannot wait for a call. Use `await runtime.call(...)`.")
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()


async def awaited(work: Coroutine[Any, Any, T]) -> T:
    """Waits for the work from any event loop. Cancelling this cancels it."""
    return await asyncio.wrap_future(submit(work))


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()  # A forked child has its parent's loop, but not the thread.
    with _lock:
        if process not in _loops:
            import uvloop  # Asyncio's own loop makes a small remote call much slower.

            _loops[process] = uvloop.new_event_loop()
            threading.Thread(
                target=_loops[process].run_forever, name=_THREAD_NAME, daemon=True
            ).start()
        return _loops[process]
