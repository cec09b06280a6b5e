"""Chooses the grids of a model's inputs and outputs, for a file that takes and gives int8.

It runs on the driver.
"""

from collections.abc import Mapping

import attrs
import numpy as np

from fedra.compiler.calibration import ranges, samples
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.graphs import Role
from fedra.compiler.quantization.rounding import Rounding
from fedra.compiler.quantization.schemes import Grid, Scheme
from fedra.errors import BackendError, DataError
from fedra.formats.tensorflow.nodes import node_of

# Integer kernels for these functions give their results on these grids, and on no others.
_FIXED_GRIDS = {
    Role.PROBABILITY: Grid(1 / 256, -128, -128, 127),
    Role.TANH: Grid(1 / 128, 0, -128, 127),
}
# How many of its own steps the rounding of the inputs may add to the error of a layer's input.
_MOST_STEPS = 8
_ROWS_TO_TRY = 16


def with_integer_ports(
    rounding: Rounding, histograms: Mapping[str, Histogram], scheme: Scheme
) -> Rounding:
    """The same rounding, with a grid for each float32 input and output."""
    graph, grids = rounding.plan.graph, {}
    for tensor in rounding.plan.ports:
        fixed = _FIXED_GRIDS.get(graph.role_of(graph.nodes[node_of(tensor)]))
        if grid := rounding.activations.get(tensor, fixed):
            grids[tensor] = grid
        elif histograms[tensor].counts.any():
            grids[tensor] = ranges.grid_for(histograms[tensor], scheme)
        else:
            raise DataError(
                f"The data gave {tensor} no finite value, so it has no range as an integer. "
                "Check the clients' rows, or leave out integer_ports."
            )
    _require_fine_enough(rounding, grids, histograms)
    return attrs.evolve(rounding, ports=grids)


def _require_fine_enough(
    rounding: Rounding, ports: Mapping[str, Grid], histograms: Mapping[str, Histogram]
) -> None:
    """Refuses inputs whose rounding the model would magnify, as it normalizes a small feature."""
    graph, first = rounding.plan.graph, _first_activations(rounding)
    if not first or graph.parameter is None:
        return
    seen = [histograms.get(tensor) for tensor in graph.inputs]
    exact = samples.made_up(graph.parameter.atoms, seen, _ROWS_TO_TRY)
    grids = map(ports.get, graph.inputs)
    moved = [x + np.float32(g.scale / 2) if g else x for x, g in zip(exact, grids, strict=True)]
    probe = graph.probe(first).definition
    before, after = samples.results_of(probe, exact), samples.results_of(probe, moved)
    if before is None or after is None:
        return
    for tensor, x, y in zip(first, before, after, strict=True):
        # The median over the rows ignores the few that are next to a jump or a pole.
        change = np.median(np.nan_to_num(np.abs(np.atleast_1d(y - x))), axis=0).max(initial=0)
        if (steps := change / rounding.activations[tensor].scale) > _MOST_STEPS:
            raise BackendError(
                f"One int8 scale is too coarse for the inputs of {graph.name}: rounding them would "
                f"move {tensor} by {steps:.0f} of its 255 steps. That happens if features differ "
                "much in size. Scale them before the model, or leave out integer_ports."
            )


def _first_activations(rounding: Rounding) -> list[str]:
    """The rounded tensors that float ops compute from the inputs, with no layer between."""
    graph, found = rounding.plan.graph, []
    layers = {layer.node.name for layer in rounding.plan.layers}
    reached = set(graph.inputs)
    for node in graph.nodes.values():
        if node.name not in layers and not reached.isdisjoint(node.inputs):
            found += [tensor for tensor in node.outputs if tensor in rounding.activations]
            if not graph.role_of(node) & Role.SHAPE:
                reached.update(node.outputs)
    return found
