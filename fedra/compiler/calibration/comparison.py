"""Measures how much quantization changes a model's tensors.

The driver builds the computation and workers run it. Only sums leave a site.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.compiler.calibration.feeding import at_clients
from fedra.compiler.graphs import ModelGraph
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation, federated_computation
from fedra.language.operators import federated_map, federated_sum, sequence_reduce


def errors_of(
    graph: ModelGraph, tensors: Sequence[str], simulation: ModelGraph, latest: Mapping[str, str]
) -> Computation:
    """A federated computation of each tensor's relative error.

    `latest` has the simulation's name for each tensor that it rounds.
    """
    program_input, exact = at_clients(graph), graph.probe(tensors)
    simulated = simulation.probe([latest.get(tensor, tensor) for tensor in tensors])

    @graph.as_step
    def add_squares(sums: Any, batch: Any) -> Any:
        return _with_squares(sums, exact(batch), simulated(batch))

    @graph.as_step
    def relative(sums: Any) -> Any:
        return _root_of_ratio(sums)

    def at_client(batches: Any) -> Any:
        return sequence_reduce(batches, np.zeros((len(tensors), 2)), add_squares)

    @federated_computation(program_input)
    def errors(data: Any) -> Any:
        """For each tensor, the root mean square of its error over that of its values."""
        return federated_map(relative, federated_sum(federated_map(at_client, data)))

    return errors


@array_computation
def _with_squares(sums: Array, exact: Any, simulated: Any) -> Array:
    return sums + xp.stack(list(map(_squares, exact, simulated)))


@array_computation
def _root_of_ratio(sums: Array) -> Array:
    return xp.sqrt(xp.where(sums[:, 0] == 0, 0, sums[:, 0] / sums[:, 1]))


def _squares(exact: Array, simulated: Array) -> Array:
    x, rounded = (xp.reshape(each, (-1,)) for each in (exact, simulated))
    is_finite = xp.isfinite(x)
    pair = (xp.astype(xp.where(is_finite, each, 0), xp.float64) for each in (rounded - x, x))
    return xp.stack([xp.sum(xp.square(each)) for each in pair])
