"""Has JAX lower stages and array leaves to StableHLO, on a driver or a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from fedra.arrays.graph import Graph
from fedra.backends.xla import array_ops, engine
from fedra.types import TensorType


def lower(function: Callable[..., list[Any]], inputs: Sequence[TensorType], device: str) -> str:
    """The text of a module whose `main` is a JAX function, for a device of that kind."""
    with array_ops.exact_types(), jax.default_device(engine.device_named(device)):
        specs = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in inputs]
        with jax.disable_jit(False):
            return jax.jit(function, keep_unused=True).lower(*specs).as_text()


def lower_graph(graph: Graph, inputs: Sequence[TensorType], device: str) -> str:
    """The text of a module that gives an array graph's results, and then its status."""

    def with_status(*arguments: Any) -> list[Any]:
        passed = []

        def note(x: Any, condition: Any, error: str, message: str) -> Any:
            passed.append(jnp.all(condition))
            return x

        results = graph.run({**array_ops.OPS, "checked": note}, arguments)
        # If all have passed, the least of these is the first.
        return [*results, jnp.argmin(jnp.stack([np.True_, *passed]))]

    return lower(with_status, inputs, device)
