"""The cleanup stage, which runs first, on the driver.

It removes identities, and folds batch normalization into the weights of the layer before it.
"""

from collections.abc import Mapping

import numpy as np

from fedra.compiler.tensorflow import constants, products
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.filters import Filter
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.types import TensorType

_IDENTITIES = ("Identity", "IdentityN", "PreventGradient", "Snapshot", "StopGradient")
_AFFINE = ("Add", "AddV2", "BiasAdd", "FusedBatchNormV3", "Mul", "Sub")


def cleaned(graph: OpGraph, leave_alone: Filter) -> OpGraph:
    return _with_scales_folded(_without_identities(graph, leave_alone), leave_alone)


def _without_identities(graph: OpGraph, leave_alone: Filter) -> OpGraph:
    """Removes identities, except those with control edges, which keep effects in order."""
    draft, origins = Draft(graph), dict[str, str]()
    staying = {name for node in graph.nodes.values() for name in node.control_inputs}
    staying.update(map(node_of, graph.outputs))
    empty_no_ops = set()
    for node in graph.nodes.values():
        for index, tensor in enumerate(node.inputs):
            draft.set_input(node, index, origins.get(tensor, tensor))
        control_inputs = [name for name in node.control_inputs if name not in empty_no_ops]
        draft.set_control_inputs(node, control_inputs)
        if node.op == "NoOp" and not control_inputs:
            empty_no_ops.add(node.name)
        if node.op in _IDENTITIES and not (
            control_inputs or node.name in staying or leave_alone(node)
        ):
            origins.update(zip(node.outputs, (origins.get(t, t) for t in node.inputs), strict=True))
    for port in map(node_of, graph.outputs):
        draft.set_control_inputs(graph.nodes[port], graph.nodes[port].control_inputs)
    return draft.finish()


def _with_scales_folded(graph: OpGraph, leave_alone: Filter) -> OpGraph:
    constant = constants.constant_tensors(graph)
    chains = {}
    for node in graph.nodes.values():
        if products.has_channels_last(node) and node.inputs[1] in constant:
            chain = [node]
            while (step := _affine_reader(graph, chain[-1], constant)) and not leave_alone(step):
                chain.append(step)
            scales = any(step.op in ("Mul", "FusedBatchNormV3") for step in chain)
            if scales and not leave_alone(node):
                chains[node] = chain[1:]
    read = (t for node, steps in chains.items() for step in (node, *steps) for t in step.inputs)
    values = constants.evaluate(graph, filter(constant.__contains__, read))
    draft = Draft(graph)
    for node, steps in chains.items():
        _fold(graph, draft, node, steps, values)
    return draft.finish() if chains else graph


def _affine_reader(graph: OpGraph, node: Node, constant: set[str]) -> Node | None:
    """The only reader of a node, if that reader just scales or shifts it by constants."""
    if len(graph.consumers[node.name]) != 1:
        return None
    reader = graph.nodes[graph.consumers[node.name][0]]
    if reader.op not in _AFFINE or reader.control_inputs:
        return None
    settings = reader.attributes
    is_first = reader.inputs[0] == node.outputs[0]
    is_plain = settings.get("data_format", "NHWC") == "NHWC" and not settings.get("is_training")
    is_affine = [t for t in reader.inputs if t not in constant] == [node.outputs[0]]
    has_one_use = not any(map(graph.readers, reader.outputs[1:]))
    is_ordered = is_first or reader.op in ("Add", "AddV2", "Mul")
    return reader if is_plain and is_affine and has_one_use and is_ordered else None


def _fold(
    graph: OpGraph, draft: Draft, node: Node, steps: list[Node], values: Mapping[str, np.ndarray]
) -> None:
    """Folds the steps that follow a product into its weights and one bias.

    It stops at the first step that has a constant which is neither a scalar nor one value for each
    channel.
    """
    weights, output = values[node.inputs[1]], graph.type_of(node.outputs[0])
    assert isinstance(output, TensorType)
    axes = products.output_axes(node, 1, weights.ndim)
    shape = [size if axis in axes else 1 for axis, size in enumerate(weights.shape)]
    scale, shift, last = np.ones(np.prod(shape)), np.zeros(np.prod(shape)), None
    for step in steps:
        operands = [values[tensor] for tensor in step.inputs if tensor in values]
        if not all(_is_by_channel(x, len(scale), len(output.shape or ())) for x in operands):
            break
        factor, offset = _affine(step, [x.astype(np.float64).ravel() for x in operands])
        scale, shift, last = scale * factor, shift * factor + offset, step
    if last is not None:
        scaled = (weights * scale.reshape(shape)).astype(np.float32)
        draft.set_input(node, 1, draft.constant(f"{node.name}/scaled_weights", scaled))
        bias = draft.constant(f"{last.name}/bias", shift.astype(np.float32))
        draft.replace(last, "BiasAdd", [node.outputs[0], bias])


def _is_by_channel(operand: np.ndarray, channels: int, rank: int) -> bool:
    is_vector = operand.shape[-1:] == (channels,) == (operand.size,)
    return operand.ndim <= rank and (operand.size == 1 or is_vector)


def _affine(step: Node, operands: list[np.ndarray]) -> tuple[np.ndarray | int, np.ndarray | int]:
    """The factor and the offset that a step applies."""
    if step.op == "FusedBatchNormV3":
        gamma, beta, mean, variance = operands
        factor = gamma / np.sqrt(variance + step.attributes["epsilon"])
        return factor, beta - mean * factor
    (operand,) = operands
    if step.op == "Mul":
        return operand, 0
    if step.op == "Sub":
        return 1, -operand
    return 1, operand
