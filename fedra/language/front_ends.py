"""Chooses the front end that traces a function into a leaf, on the driver.

There is one for array code, and one for each framework. A front end is a module with `trace_leaf`,
with `run_graph`, which computes an array graph on its own kind of tensor, and with `seeding`, a
block whose random draws follow from a seed and a number. A framework's also has `from_numpy`. It
imports its framework, so it is loaded when it is first needed.
"""

import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs

from fedra import extras
from fedra.language.arguments import Arguments
from fedra.language.references import References
from fedra.language.tracing import Closure

T = TypeVar("T")
Tracer = Callable[[Callable[..., Any], Arguments], Closure]

ARRAYS, TENSORFLOW, JAX, TORCH = "array", "tensorflow", "jax", "torch"
_EXTRAS = {JAX: "xla", TORCH: "torch"}
_FRAMEWORKS = {
    **dict.fromkeys(["tensorflow", "keras"], TENSORFLOW),
    **dict.fromkeys(["jax", "jaxlib", "flax", "optax"], JAX),
    "torch": TORCH,
}
_ARRAY_CODE = "__array_namespace__"
# Code that calls these may take another branch for an array than for a tensor, with no error.
_PROBES = {"getattr", "hasattr"}


def front_end(framework: str) -> Any:
    if framework in _EXTRAS:
        extras.require(framework, extra=_EXTRAS[framework], purpose=f"{framework}_computation")
    return importlib.import_module(f"fedra.language.{framework}_leaves")


@attrs.frozen
class FrontEndTracer:
    """The tracer of one front end."""

    framework: str

    def __call__(self, function: Callable[..., Any], arguments: Arguments) -> Closure:
        return front_end(self.framework).trace_leaf(function, arguments)


def tracer_of(framework: str) -> Tracer:
    return FrontEndTracer(framework)


def framework_of(tensor: Any) -> str | None:
    """The framework that a tensor belongs to, if any."""
    libraries = (base.__module__.partition(".")[0] for base in type(tensor).__mro__)
    return next((_FRAMEWORKS[name] for name in libraries if name in _FRAMEWORKS), None)


def frameworks_for(code: Iterable[Any], default: str | None = TENSORFLOW) -> list[str]:
    """The front ends to try in turn, on code that does not say which one it is written for.

    Code that names TensorFlow goes straight to it, since it may ask whether a value is one of its
    tensors. Other code is tried as array code first. If that fails, it goes to the framework that
    it names, and then to `default`. Code that probes for attributes tries TensorFlow first.
    """
    found = list(map(References, code))
    libraries = {name for references in found for name in references.libraries}
    names = {name for references in found for name in references.names}
    named = sorted({_FRAMEWORKS[name] for name in libraries & _FRAMEWORKS.keys()})
    if TENSORFLOW in named:
        return [TENSORFLOW]
    if _ARRAY_CODE in names:
        return [ARRAYS, *named]
    if names & _PROBES and not named and default in (None, TENSORFLOW) and is_installed(TENSORFLOW):
        return [TENSORFLOW, ARRAYS]
    if default is None:
        return [ARRAYS, *named]
    return list(dict.fromkeys([ARRAYS, *named, *([default] if is_installed(default) else [])]))


def is_installed(framework: str) -> bool:
    return importlib.util.find_spec(framework) is not None


def is_array_code(function: Callable[..., Any]) -> bool:
    return _ARRAY_CODE in References(function).names


def first_that_works(frameworks: Sequence[str]) -> Tracer:
    """A tracer that tries some front ends in turn."""
    return lambda *traced: first_result(frameworks, lambda name: tracer_of(name)(*traced))


def first_result(frameworks: Sequence[str], attempt: Callable[[str], T]) -> T:
    """Tries something with each front end. If all fail, the first framework's error is raised."""
    errors = []
    for framework in frameworks:
        try:
            return attempt(framework)
        except Exception as error:  # Libraries raise all kinds when they get a strange value.
            errors.append(error)
    raise errors[1] if frameworks[0] == ARRAYS and errors[1:] else errors[0]
