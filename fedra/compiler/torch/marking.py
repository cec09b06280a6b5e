"""Marks a PyTorch graph's int8 tensors in the way that XNNPACK's partitioner expects.

It runs on the driver. The partitioner makes an op integer if each of its inputs comes straight from
a `dequantize` op of its own, and its output goes straight into a `quantize` op. Either way the op
gives the same result, so the marked graph computes what the simulation does.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
import torchao.quantization.pt2e  # noqa: F401 - it defines the ops in quantized_decomposed

from fedra.compiler.graphs import Role, Weights
from fedra.compiler.quantization import weights as weight_grids
from fedra.compiler.quantization.schemes import Grid
from fedra.compiler.torch import products
from fedra.compiler.torch.graph import TorchGraph, rounded
from fedra.compiler.torch.nodes import OUTPUT, Draft, call_of
from fedra.formats.tensorflow.nodes import Node, node_of

_OPS = torch.ops.quantized_decomposed
_LEAST, _MOST = -128, 127
# In int8, XNNPACK's kernels for these ops copy integers, so both their sides need the same grid.
_COPYING = ("cat", "clamp", "hardtanh", "narrow", "relu", "relu6", "select", "slice")


def marked(simulation: TorchGraph, weights: Sequence[Weights]) -> TorchGraph:
    """The simulation of a graph, with PyTorch's ops for quantized tensors in place of rounding."""
    graph = _with_grids_at_copies(_with_grids_passed_on(simulation))
    draft = Draft(graph.nodes)
    for each in weights:
        if node := graph.nodes.get(each.node.name):
            _mark_weights(graph, draft, node, each)
    for node in graph.nodes.values():
        if grid := _grid_of(node):
            settings = (
                grid.scale,
                grid.int8_zero_point,
                _LEAST,
                _MOST,
                torch.int8,
            )
            source = draft.nodes[node.name].inputs[0]
            quantize, dequantize = _OPS.quantize_per_tensor, _OPS.dequantize_per_tensor
            integers = draft.apply(node.name, quantize.default, source, *settings)
            for reader in graph.readers(node.outputs[0]):
                floats = draft.apply(node.name, dequantize.default, integers, *settings)
                draft.redirect(node.outputs[0], floats, [reader])
    return attrs.evolve(graph, nodes=draft.finish())


def _grid_of(node: Node) -> Grid | None:
    call = call_of(node)
    return call.args[1] if call.function is rounded else None


def _with_grids_passed_on(graph: TorchGraph) -> TorchGraph:
    """Rounds again after each op that keeps values on their grid, which changes no value."""
    draft, grids = Draft(graph.nodes), dict[str, Grid]()
    for node in graph.nodes.values():
        output = node.outputs[0]
        if grid := _grid_of(node):
            grids[output] = grid
        elif graph.role_of(node) & Role.SAME_GRID and node.inputs[0] in grids and node.op != OUTPUT:
            grids[output] = grids[node.inputs[0]]
            again = draft.apply(f"{node.name}/rounded", rounded, output, grids[output])
            draft.redirect(output, again, graph.readers(output))
    return attrs.evolve(graph, nodes=draft.finish())


def _with_grids_at_copies(graph: TorchGraph) -> TorchGraph:
    """Where an op picks among values of other grids, rounds them before it as well as after."""
    draft = Draft(graph.nodes)
    for node in graph.nodes.values():
        readers = graph.readers(node.outputs[0])
        is_copying = node.op in _COPYING or graph.role_of(node) & Role.SAME_GRID
        if is_copying and len(readers) == 1 and (after := _grid_of(readers[0])):
            for tensor in dict.fromkeys(node.inputs):
                if _grid_of(graph.nodes[node_of(tensor)]) not in (None, after):
                    moved = draft.apply(f"{node.name}/regridded", rounded, tensor, after)
                    draft.redirect(tensor, moved, [node])
    return attrs.evolve(graph, nodes=draft.finish())


def _mark_weights(graph: TorchGraph, draft: Draft, node: Node, weights: Weights) -> None:
    assert weights.scales is not None
    before, after = _grid_of(graph.nodes[node_of(node.inputs[0])]), _grid_after(graph, node)
    if before is None or after is None:
        return  # Its data was empty, so it stays in floating point.
    axis = products.channel_axis(node) or 0
    bias = next(iter(graph.values_of(node.inputs[2:]).values()), np.zeros(1))
    scales = np.atleast_1d(weights.scales)
    scales = weight_grids.wide_enough(scales, bias, before.scale, after.scale)
    steps = weight_grids.steps_of(weights.values, scales, axis).astype(np.int8)
    integers = draft.constant(f"{node.name}/integer_weights", torch.tensor(steps))
    limits = (-_MOST, _MOST, torch.int8)
    settings: tuple[Any, ...]
    if weights.scales.ndim:
        dequantize, zeros = _OPS.dequantize_per_channel, torch.zeros(len(scales), dtype=torch.int64)
        settings = (torch.tensor(scales), zeros, axis, *limits)
    else:
        dequantize, settings = _OPS.dequantize_per_tensor, (float(scales[0]), 0, *limits)
    floats = draft.apply(f"{node.name}/weights", dequantize.default, integers, *settings)
    draft.set_input(node, weights.position, floats)
    if len(node.inputs) > 2:
        # XNNPACK would round a bias that two layers share only once, to the first one's scale.
        draft.set_input(node, 2, draft.constant(f"{node.name}/own_bias", torch.tensor(bias)))


def _grid_after(graph: TorchGraph, node: Node) -> Grid | None:
    while len(readers := graph.readers(node.outputs[0])) == 1:
        if not graph.role_of(node := readers[0]) & Role.RELU:
            return _grid_of(node)
    return None
