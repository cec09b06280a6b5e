"""The interfaces that a backend implements, on a driver or a worker.

Every backend is a `Backend`. The other protocols are abilities that it may add.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, Protocol, Self, runtime_checkable

from fedra.backends.options import Configured
from fedra.errors import BackendError
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.explaining import WeightExplanation
from fedra.planner.stages import ClientStage, ServerStage
from fedra.values.columns import Records


class Cancellation:
    """A signal that tells work on other threads that its result is no longer wanted."""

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
        """Calls `callback` if the work is cancelled during the `with` block.

        The callback runs on the thread that cancels.
        """
        with self._lock:
            self.check()
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._callbacks.remove(callback)


class CompileError(BackendError):
    """A failure to compile, which would happen again if the backend were asked again."""


class Executable(Protocol):
    """A compiled leaf or stage, as a backend's `compile` returns it. It may be a plain function."""

    def __call__(self, arguments: Sequence[Any], cancellation: Cancellation, /) -> Sequence[Any]:
        """Computes the atoms of the result from those of the parameter, which it must not change.

        It is called from several threads at once. It raises `ExecutionError` if the leaf's own code
        fails. Any other exception means that the backend has failed, and the next one is tried.
        """


@runtime_checkable
class Backend(Protocol):
    """An engine that runs leaves.

    It must be hashable, because backends that compare equal share what they compile.
    """

    @property
    def name(self) -> str: ...

    def why_not(self, leaf: Leaf) -> str | None:
        """The reason that this backend cannot run a leaf, or None if it can."""

    def compile(self, leaf: Leaf) -> Executable:
        """Makes a leaf ready to run. It is called only if `why_not` returned None for the leaf."""


@runtime_checkable
class FusingBackend(Backend, Protocol):
    """A backend that can also run a whole stage, with its loops, in one call."""

    def why_not_fuse(self, stage: ServerStage | ClientStage) -> str | None:
        """The reason that this backend cannot fuse a stage, or None if it can.

        It is asked only if it can run each leaf of the stage.
        """

    def fuse_server_stage(self, stage: ServerStage) -> Executable:
        """An executable from the parameters of the stage's block to its results."""

    def fuse_client_stage(self, stage: ClientStage, example: Records) -> Executable:
        """An executable that runs the stage on a shard whose records are laid out like `example`.

        It takes the atoms that all clients share, and then the shard's records, which have the
        columns of all the per-client arguments. It returns the atoms of the partial aggregates, and
        then records of the clients' outputs.
        """


@runtime_checkable
class LockstepBackend(FusingBackend, Protocol):
    """A backend that may run a fused stage for groups of clients, if its option says so."""

    @property
    def lockstep(self) -> bool: ...

    def explain_lockstep(self, stage: ClientStage) -> tuple[WeightExplanation, ...]:
        """What it does with each weight that a stage trains, when that option is true."""


@runtime_checkable
class SpreadingBackend(Backend, Protocol):
    """A backend that may have several devices, to which shards are assigned in turn."""

    def by_device(self) -> Mapping[str, Self]:
        """Maps the name of each device to a copy of this backend that uses only that device."""


def holds_values(backend: Backend | None) -> bool:
    """Whether a backend computes in memory of its own, as on a GPU.

    Its fused stages then take and give `DeviceArray`s, and a stage has a shard for each device.
    """
    return getattr(backend, "holds_values", False)


@runtime_checkable
class QuickBackend(Backend, Protocol):
    """A backend that can tell when a leaf is quick enough to run on the event loop."""

    def is_quick(self, leaf: Leaf) -> bool:
        """Whether every run of a leaf but the first takes only microseconds, whatever its input."""


@runtime_checkable
class OptionalBackend(Backend, Protocol):
    """A backend whose library may be missing."""

    def why_unavailable(self) -> str | None:
        """What is missing and how to install it, or None if nothing is."""


def label_of(backend: Backend) -> str:
    """The name of a backend, followed by the options that it was given if it is `Configured`."""
    return str(backend) if isinstance(backend, Configured) else backend.name


def summary_of(error: BaseException) -> str:
    """The first few lines of a library's error, whose full text may go on for pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    error_lines = [line for line in lines if "error:" in line] or lines
    return f"{type(error).__name__}: {' '.join(error_lines[:3])[:500]}"
