"""What a backend must offer."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol, runtime_checkable

from fedra.data.columns import Records
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage


class Cancellation:
    """Tells work on other threads that nobody wants its result any more."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def check(self) -> None:
        """Raises `CancelledError` if the work is cancelled."""
        if self._is_cancelled:
            raise CancelledError

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Has `callback` called, from another thread, if the work is cancelled meanwhile."""
        with self._lock:
            self.check()
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._callbacks.remove(callback)


class Executable(Protocol):
    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation, /) -> Sequence[Any]:
        """Maps the parameter's atoms, which it must not change, to the result's.

        It is called from several threads at once. It raises `ExecutionError` if the code fails.
        """


@runtime_checkable
class Backend(Protocol):
    """An engine. Backends that compare equal share what they compile, so they must be hashable."""

    @property
    def name(self) -> str: ...

    def why_not(self, leaf: Leaf) -> str | None:
        """The reason that this backend cannot run a leaf, or None if it can."""

    def compile(self, leaf: Leaf) -> Executable: ...


@runtime_checkable
class FusingBackend(Backend, Protocol):
    """A backend that can also run a whole stage, with its loops, in one call."""

    def can_fuse(self, stage: ServerStage | ClientStage) -> bool: ...

    def fuse_server_stage(self, stage: ServerStage) -> Executable: ...

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        """An executable for records that are laid out like `example`.

        It takes the shared atoms and then the records of a shard, with the columns of all bundles.
        It gives the atoms of the state, and then records of the kept and fetched slots.
        """
