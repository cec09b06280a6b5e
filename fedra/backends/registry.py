"""Finds backends by name, on a driver or a worker.

They are Fedra's own, and those that other packages declare as entry points.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable
from importlib import metadata

import attrs

from fedra.backends import options
from fedra.backends.edge.armnn import ArmNN
from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.edge.iree import IREE
from fedra.backends.edge.litert import LiteRT
from fedra.backends.numpy import NumPy
from fedra.backends.protocol import Backend, Executable, OptionalBackend, label_of
from fedra.backends.tensorflow import TensorFlow
from fedra.backends.torch import Torch
from fedra.backends.xla import XLA
from fedra.errors import BackendError
from fedra.ir.leaf import Leaf

ENTRY_POINTS = "fedra.backends"

BackendSpec = str | Backend | Iterable[str | Backend] | None
Factory = Callable[..., Backend]

# These are entry points too, but listing them here saves a search of every installed package.
_OWN: dict[str, Factory] = {
    c.name: c for c in (NumPy, TensorFlow, Torch, XLA, LiteRT, IREE, ArmNN, ExecuTorch)
}
# By default, each format of leaf goes to the engine that it was made for.
_DEFAULTS = (NumPy, TensorFlow, XLA, LiteRT, ExecuTorch, Torch)
# The options that affect which backend a leaf or a stage goes to.
_ANNOUNCED = ("allow", "fuse", "lockstep", "partition", "precision")


class BackendWarning(RuntimeWarning):
    """A warning that a backend in a preference list is not available, and is skipped."""


@attrs.frozen
class Missing:
    """A placeholder for a backend that is not available. It refuses each leaf, and says why."""

    name: str
    reason: str

    def why_unavailable(self) -> str:
        return self.reason

    def why_not(self, leaf: Leaf) -> str:
        return self.reason

    def compile(self, leaf: Leaf) -> Executable:
        raise BackendError(f"{self.name}: {self.reason}")


def to_backends(spec: BackendSpec) -> tuple[Backend, ...]:
    """A preference list of backends, from backend objects and text such as `litert:threads=2`."""
    if spec is None:
        return tuple(_if_available(factory()) for factory in _DEFAULTS)
    entries = list(spec) if isinstance(spec, Iterable) and not isinstance(spec, str) else [spec]
    if not entries:
        raise BackendError("The list of backends is empty. Name at least one.")
    backends = tuple(dict.fromkeys(map(to_backend, entries)))
    for backend in backends:
        if isinstance(backend, Missing) and backend not in entries:
            message = f"Skipping the backend {backend.name}: {backend.reason}"
            warnings.warn(message, BackendWarning, stacklevel=4)
    return backends


def to_backend(entry: str | Backend) -> Backend:
    """One backend, from an object or from text. It is a `Missing` if it is not available."""
    if isinstance(entry, str):
        name, given = options.parse(entry)
        factory = factory_named(name)
        try:
            inspect.signature(factory).bind(**given)
        except TypeError:
            known = ", ".join(inspect.signature(factory).parameters) or "none"
            raise ValueError(f"{name} cannot honour {entry!r}. Its options are {known}.") from None
        return _if_available(factory(**given))
    if isinstance(entry, type) or not isinstance(entry, Backend):
        raise TypeError(
            f"{entry!r:.80} is not a backend. Give a name, or an object with a name, "
            "why_not(leaf) and compile(leaf), such as fedra.backends.LiteRT()."
        )
    if not isinstance(entry, Hashable):
        raise TypeError(
            f"The backend {entry.name} must be hashable, as a dataclass with frozen=True is."
        )
    return _if_available(entry)


def announcement(backend: Backend) -> str:
    """How a worker describes a backend to drivers, so that they can predict where leaves run."""
    name, given = options.parse(label_of(backend))
    return ":".join([name, *(f"{key}={given[key]}" for key in _ANNOUNCED if key in given)])


def as_announced(text: str) -> Backend:
    """The driver's model of a worker's backend. It is never run, so it need not be installed."""
    with contextlib.suppress(KeyError, ValueError):
        name, given = options.parse(text)
        return _OWN[name](**{key: given[key] for key in _ANNOUNCED if key in given})
    return Missing(f"{text!r:.40}".strip("'"), "only the worker can tell what it takes")


def available(backends: Iterable[Backend]) -> list[Backend]:
    return [backend for backend in backends if not isinstance(backend, Missing)]


def names() -> list[str]:
    declared = metadata.entry_points(group=ENTRY_POINTS).names
    return [*_OWN, *sorted(declared - _OWN.keys())]


def factory_named(name: str) -> Factory:
    if name in _OWN:
        return _OWN[name]
    point = next(iter(metadata.entry_points(group=ENTRY_POINTS, name=name)), None)
    if point is None:
        reason = f"there is no backend of that name. Use one of {', '.join(names())}."
    else:
        try:
            return point.load()
        except Exception as error:  # One broken package must not make the others unusable.
            reason = f"{point.value} cannot be loaded ({type(error).__name__}: {error})."
    return lambda **_: Missing(name, reason)


def _if_available(backend: Backend) -> Backend:
    reason = backend.why_unavailable() if isinstance(backend, OptionalBackend) else None
    return backend if reason is None else Missing(backend.name, reason)
