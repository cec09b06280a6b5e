"""The decorators that trace Python functions into computations, on the driver."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from fedra.language import operands
from fedra.language.arguments import Arguments
from fedra.language.computation import Computation, PolymorphicComputation, TypedComputation
from fedra.language.front_ends import ARRAYS, JAX, TENSORFLOW, TORCH, Tracer, tracer_of
from fedra.types import to_type

Decorator = Callable[[Callable[..., Any]], Computation]


@overload
def array_computation(dtype: type, /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def array_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def array_computation(*types: Any) -> Decorator: ...
def array_computation(*args: Any) -> Computation | Decorator:
    """Makes a computation of array code, which runs with any framework or with none.

    It is used like `tf_computation`. The function gets arrays of the Python array API standard, so
    it uses operators and the functions of `x.__array_namespace__()`. An unknown size is None. A
    leaf of any framework can call it.
    """
    return _decorate(tracer_of(ARRAYS), args)


@overload
def torch_computation(dtype: type, /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def torch_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def torch_computation(*types: Any) -> Decorator: ...
def torch_computation(*args: Any) -> Computation | Decorator:
    """Makes a computation of PyTorch code, which works on one participant's tensors.

    It is used like `tf_computation`. Tensors from outside, such as a module's parameters, are
    stored with the values that they have now. The code may not branch on the contents of a tensor
    or on an unknown size. If it needs two unknown sizes to be equal, then all those of the same
    axis must be.
    """
    return _decorate(tracer_of(TORCH), args)


@overload
def tf_computation(dtype: type, /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def tf_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def tf_computation(*types: Any) -> Decorator: ...
def tf_computation(*args: Any) -> Computation | Decorator:
    """Makes a computation of TensorFlow code, which works on one participant's values.

    Use it as `@tf_computation(types...)` or `tf_computation(function, types...)`, with a type for
    each parameter. With no types, the function is traced once for each type of argument.

    Tensors arrive as tensors, and sequences as `tf.data.Dataset`s. Variables and lookup tables
    start afresh on each call; those from outside start with the value that they had when traced.
    """
    return _decorate(tracer_of(TENSORFLOW), args)


@overload
def jax_computation(dtype: type, /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def jax_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def jax_computation(*types: Any) -> Decorator: ...
def jax_computation(*args: Any) -> Computation | Decorator:
    """Makes a computation of JAX code, which works on one participant's tensors.

    It is used like `tf_computation`. An unknown size is symbolic, and must be at least 1 in a call.
    If the code needs two unknown sizes to be equal, then all those of the same axis must be. It can
    call array computations, and capture values whose shapes are fixed.
    """
    return _decorate(tracer_of(JAX), args)


@overload
def federated_computation(dtype: type, /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def federated_computation(function: Callable[..., Any], /, *types: Any) -> Computation: ...
@overload
def federated_computation(*types: Any) -> Decorator: ...
def federated_computation(*args: Any) -> Computation | Decorator:
    """Makes a computation of a function that applies federated operators and other computations.

    It is used like `tf_computation`. The function runs only once, on placeholders for its
    arguments, so that its steps can be recorded.
    """
    return _decorate(operands.trace_program, args)


def split_function(args: tuple[Any, ...]) -> tuple[Callable[..., Any] | None, tuple[Any, ...]]:
    """Splits a decorator's arguments into the function, if it comes first, and the types."""
    # A class, such as np.float32, is callable too, but stands for a type.
    if args and callable(args[0]) and not isinstance(args[0], type):
        return args[0], args[1:]
    return None, args


def _decorate(tracer: Tracer, args: tuple[Any, ...]) -> Computation | Decorator:
    given, specs = split_function(args)
    types = [to_type(spec) for spec in specs]

    def decorator(function: Callable[..., Any]) -> Computation:
        if not types and inspect.signature(function).parameters:
            return PolymorphicComputation(function, tracer)
        return TypedComputation.of_function(function, Arguments.of_types(function, types), tracer)

    return decorator if given is None else decorator(given)
