"""What a backend must offer."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol, Self, runtime_checkable

from fedra.backends.options import Configured
from fedra.errors import BackendError
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage, ServerStage
from fedra.values.columns import Records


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


class CompileError(BackendError):
    """A backend cannot compile something, and would fail again if it were asked again."""


class Executable(Protocol):
    """What a backend's `compile` gives. A plain function will do."""

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation, /) -> Sequence[Any]:
        """Maps the parameter's atoms, which it must not change, to the result's.

        It is called from several threads at once. It raises `ExecutionError` if the code fails.
        Any other exception means that the backend has failed, and that the next should be tried.
        """


@runtime_checkable
class Backend(Protocol):
    """An engine. Backends that compare equal share what they compile, so they must be hashable."""

    @property
    def name(self) -> str: ...

    def why_not(self, leaf: Leaf) -> str | None:
        """The reason that this backend cannot run a leaf, or None if it can."""

    def compile(self, leaf: Leaf) -> Executable:
        """Makes a leaf ready to run, after `why_not` has given None for it."""


@runtime_checkable
class FusingBackend(Backend, Protocol):
    """A backend that can also run a whole stage, with its loops, in one call."""

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        """The reason that it cannot fuse a stage whose leaves it can run, or None if it can."""

    def fuse_server_stage(self, stage: ServerStage) -> Executable: ...

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        """An executable for records that are laid out like `example`.

        It takes the shared atoms and then the records of a shard, with the columns of all bundles.
        It gives the atoms of the state, and then records of the kept and fetched slots.
        """


@runtime_checkable
class SpreadingBackend(Backend, Protocol):
    """A backend that may have several devices. Shards take them in turn."""

    def by_device(self) -> Mapping[str, Self]:
        """For the name of each device, this backend on that device alone."""


@runtime_checkable
class QuickBackend(Backend, Protocol):
    """A backend that may run on the event loop."""

    def is_quick(self, leaf: Leaf) -> bool:
        """Whether a leaf, once it has run, is sure to take microseconds, whatever its input."""


@runtime_checkable
class OptionalBackend(Backend, Protocol):
    """A backend whose library may be missing."""

    def why_unavailable(self) -> str | None:
        """What is missing and how to install it, or None if nothing is."""


def label_of(backend: Backend) -> str:
    """The name of a backend, with the options that it was given if it can spell them."""
    return str(backend) if isinstance(backend, Configured) else backend.name


def summary_of(error: BaseException) -> str:
    """The start of a library's text, which may go on for pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    telling = [line for line in lines if "error:" in line] or lines
    return f"{type(error).__name__}: {' '.join(telling[:3])[:500]}"
