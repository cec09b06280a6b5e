"""Runs an optimizer's methods on the driver, outside the leaves that they are traced into."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedra.aggregators.tensors import flatten, map_tensors, pack_like
from fedra.arrays import array
from fedra.backends.numpy import ops
from fedra.language import front_ends
from fedra.types import torch_tensors
from fedra.types.inference import infer_type


def on_any_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a method that is array code take the tensors of any library, and give the same kind.

    A user's optimizer may be TensorFlow code that calls one of Fedra's own.
    """

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, array.Array) for x in flatten((args, kwargs))):
            return method(self, *args, **kwargs)
        return _as_array_code(lambda own, named: method(self, *own, **named), args, kwargs)

    return call


def call_eagerly(frameworks: Sequence[str], function: Callable[[Any], Any], argument: Any) -> Any:
    """Calls a function on NumPy arrays, as code of the first front end that it works with."""

    def call(framework: str) -> Any:
        if framework == front_ends.ARRAYS:
            return _as_array_code(function, argument)
        return function(map_tensors(front_ends.front_end(framework).from_numpy, argument))

    result = front_ends.first_result(frameworks, call)
    return map_tensors(lambda x: np.array(torch_tensors.to_numpy(x)), result)


def _as_array_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces a function for its arguments, and computes it with their library's own ops."""
    flat = flatten(arguments)
    tensors = [x for x in flat if hasattr(x, "shape")]
    results = []

    def traced(*placeholders: array.Array) -> list[Any]:
        remaining = iter(placeholders)
        given = (next(remaining) if hasattr(x, "shape") else x for x in flat)
        results.append(function(*pack_like(arguments, given)))
        return flatten(results[0])

    types: list[Any] = list(map(infer_type, tensors))
    graph = array.trace(traced, types)
    if framework := next(filter(None, map(front_ends.framework_of, tensors)), None):
        return pack_like(results[0], front_ends.front_end(framework).run_graph(graph, tensors))
    with ops.running():
        return pack_like(results[0], graph.run(ops.OPS, tensors))
