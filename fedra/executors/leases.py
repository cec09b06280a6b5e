"""Ties what is held elsewhere, such as a value at a worker, to the life of a Python object."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lease(Generic[T]):
    """A claim on something that is given back when the last reference to the lease goes.

    `give_back` always runs on the event loop that the lease was made on.
    """

    __slots__ = ("_give_back", "_loop", "_thread", "held")

    def __init__(self, held: T, give_back: Callable[[T], None]) -> None:
        self.held = held
        self._give_back = give_back
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        if self._loop.is_closed():
            return
        if current_thread() == self._thread:
            self._give_back(self.held)
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed in the meantime.
            self._loop.call_soon_threadsafe(self._give_back, self.held)
