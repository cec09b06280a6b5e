"""Backends by name."""

from collections.abc import Callable, Iterable

from fedra.backends.protocol import Backend
from fedra.backends.tensorflow import TensorFlow
from fedra.errors import BackendError

BackendSpec = str | Backend | Iterable[str | Backend] | None

_BY_NAME: dict[str, Callable[[], Backend]] = {"tensorflow": TensorFlow}


def to_backends(spec: BackendSpec) -> tuple[Backend, ...]:
    """A preference list of backends, from names and backend objects."""
    if spec is None:
        return (TensorFlow(),)
    entries = [spec] if isinstance(spec, str | Backend) else list(spec)
    if not entries:
        raise BackendError("The list of backends is empty. Name at least one.")
    return tuple(map(_to_backend, entries))


def _to_backend(entry: str | Backend) -> Backend:
    if isinstance(entry, Backend):
        return entry
    if entry not in _BY_NAME:
        raise BackendError(f"There is no backend {entry!r}. Use one of {', '.join(_BY_NAME)}.")
    return _BY_NAME[entry]()
