"""Chooses the front end that traces a function into a leaf, on the driver.

There is one for array code, and one for each framework. A front end is a module with `trace_leaf`,
and with `run_graph`, which computes an array graph on its own kind of tensor. It imports its
framework, so it is loaded when it is first needed.
"""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

from fedra import extras
from fedra.language.arguments import Arguments
from fedra.language.references import References
from fedra.language.tracing import Closure

Tracer = Callable[[Callable[..., Any], Arguments], Closure]

ARRAYS, TENSORFLOW, JAX, TORCH = "array", "tensorflow", "jax", "torch"
_EXTRAS = {JAX: "xla", TORCH: "torch"}
_FRAMEWORKS = {
    **dict.fromkeys(["tensorflow", "keras"], TENSORFLOW),
    **dict.fromkeys(["jax", "jaxlib", "flax", "optax"], JAX),
    "torch": TORCH,
}


def front_end(framework: str) -> Any:
    if framework in _EXTRAS:
        extras.require(framework, extra=_EXTRAS[framework], purpose=f"{framework}_computation")
    return importlib.import_module(f"fedra.language.{framework}_leaves")


def tracer_of(framework: str) -> Tracer:
    return lambda function, arguments: front_end(framework).trace_leaf(function, arguments)


def framework_of(tensor: Any) -> str | None:
    """The framework that a tensor belongs to, if any."""
    libraries = (base.__module__.partition(".")[0] for base in type(tensor).__mro__)
    return next((_FRAMEWORKS[name] for name in libraries if name in _FRAMEWORKS), None)


def frameworks_for(code: Iterable[Callable[..., Any]], default: str = TENSORFLOW) -> list[str]:
    """The front ends to try in turn, on code that does not say which one it is written for.

    Code that names TensorFlow goes straight to it, since it may ask whether a value is one of its
    tensors. Other code is tried as array code first. If that fails, it goes to the framework that
    it names, and then to `default`.
    """
    searches = list(map(References, code))
    named = {_FRAMEWORKS[x] for search in searches for x in search.libraries if x in _FRAMEWORKS}
    if TENSORFLOW in named:
        return [TENSORFLOW]
    if any("__array_namespace__" in search.names for search in searches):
        return [ARRAYS, *sorted(named)]
    is_installed = default in named or importlib.util.find_spec(default) is not None
    return list(dict.fromkeys([ARRAYS, *sorted(named), *([default] if is_installed else [])]))


def first_that_works(frameworks: list[str]) -> Tracer:
    """A tracer that tries some front ends. If all fail, the first framework's error is raised."""

    def trace(function: Callable[..., Any], arguments: Arguments) -> Closure:
        errors = []
        for framework in frameworks:
            try:
                return tracer_of(framework)(function, arguments)
            except Exception as error:  # Libraries raise all kinds when given a strange value.
                errors.append(error)
        raise errors[min(1, len(errors) - 1)]

    return trace
