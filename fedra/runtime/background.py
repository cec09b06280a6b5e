"""The driver's background event loop. All runtimes work on it, so a caller needs no loop."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_THREAD_NAME = "fedra-loop"
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Starts the work on the background loop, from any thread."""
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
    """Waits for the work from any event loop. Cancelling the wait cancels the work.

    It does what `asyncio.wrap_future(submit(work))` does, without that one's locks and callbacks.
    """
    loop, caller = _loop(), asyncio.get_running_loop()
    is_over = caller.create_future()
    task: asyncio.Task[T]

    def start() -> None:
        nonlocal task
        task = loop.create_task(work)
        task.add_done_callback(report)

    def report(_: object) -> None:
        if not task.cancelled():
            task.exception()  # Otherwise it is logged as lost, if the caller has left.
        with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
            caller.call_soon_threadsafe(wake)

    def wake() -> None:
        if not is_over.done():
            is_over.set_result(None)

    loop.call_soon_threadsafe(start)
    try:
        await is_over
    except asyncio.CancelledError:
        loop.call_soon_threadsafe(lambda: task.cancel())  # noqa: PLW0108 - it may not exist yet
        raise
    return task.result()


def _loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()  # A forked child has its parent's loop, but not the thread.
    if process in _loops:
        return _loops[process]
    with _lock:
        if process not in _loops:
            import uvloop  # Asyncio's own loop makes a small remote call much slower.

            _loops[process] = uvloop.new_event_loop()
            threading.Thread(
                target=_loops[process].run_forever, name=_THREAD_NAME, daemon=True
            ).start()
        return _loops[process]
