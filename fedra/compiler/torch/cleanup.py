"""The cleanup stage for a PyTorch module, on the driver.

It removes copies, writes products with a constant matrix as linear layers, and folds batch
normalization into the weights of the layer before it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fedra.compiler.graphs import ModelGraph
from fedra.compiler.torch import products
from fedra.compiler.torch.nodes import Call, Draft, Operand, batch_norm, call_of
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.filters import Filter

aten = torch.ops.aten

Step = Callable[[ModelGraph, Filter], Mapping[str, Node]]

_COPIES = (aten.alias.default, aten.clone.default, aten.detach.default)


def without_copies(graph: ModelGraph, leave_alone: Filter) -> dict[str, Node]:
    """Nothing writes to a tensor of the graph, so no copy is needed. Dropout has become one."""
    draft = Draft(graph.nodes)
    for node in graph.nodes.values():
        if call_of(node).function in _COPIES and not leave_alone(node):
            source = draft.nodes[node.name].inputs[0]
            draft.redirect(node.outputs[0], source, graph.readers(node.outputs[0]))
    return draft.finish()


def with_linear_layers(graph: ModelGraph, leave_alone: Filter) -> dict[str, Node]:
    """XNNPACK has int8 kernels for `linear`, but not for `x @ weights`."""
    draft, constant = Draft(graph.nodes), graph.constant_tensors()
    for node in graph.nodes.values():
        call = call_of(node)
        if call.function in (aten.matmul.default, aten.mm.default):
            operands = node.inputs
        elif call.function is aten.addmm.default and not call.kwargs:
            operands = (*node.inputs[1:], node.inputs[0])
        else:
            continue
        if operands[0] in constant or not constant >= set(operands[1:]) or leave_alone(node):
            continue
        matrix, *bias = map(torch.tensor, map(graph.values_of(operands[1:]).get, operands[1:]))
        if matrix.ndim == 2 and all(each.shape == matrix.shape[1:] for each in bias):
            inputs = [operands[0], draft.constant(f"{node.name}/weight", matrix.T), *operands[2:]]
            arguments = tuple(map(Operand, range(len(inputs))))
            draft.replace(node, Call(aten.linear.default, arguments, {}, call.shape), inputs)
    return draft.finish()


def with_normalization_folded(graph: ModelGraph, leave_alone: Filter) -> dict[str, Node]:
    draft, constant = Draft(graph.nodes), graph.constant_tensors()
    for node in graph.nodes.values():
        if call_of(node).function is not batch_norm or leave_alone(node):
            continue
        product = graph.nodes[node_of(node.inputs[0])]
        is_alone = graph.readers(node.inputs[0]) == [node]
        is_fixed = constant >= {*product.inputs[1:], *node.inputs[1:]}
        is_free = products.has_channels_second(product) and not leave_alone(product)
        if is_alone and is_fixed and is_free:
            _fold(graph, draft, product, node)
    return draft.finish()


def _fold(graph: ModelGraph, draft: Draft, product: Node, normalization: Node) -> None:
    def arguments_of(node: Node) -> tuple[Any, ...]:
        values = graph.values_of(node.inputs[1:])
        operands = [None, *(torch.tensor(values[tensor]) for tensor in node.inputs[1:])]
        return Call(lambda *args: args, call_of(node).args)(operands)

    _, weight, bias = (*arguments_of(product), None)[:3]
    _, scale, shift, mean, variance, _, epsilon = arguments_of(normalization)
    is_transposed = products.channel_axis(product) == 1
    folded = fuse_conv_bn_weights(
        weight, bias, mean, variance, epsilon, scale, shift, is_transposed
    )
    names = (f"{product.name}/scaled_weights", f"{product.name}/bias")
    inputs = [draft.nodes[product.name].inputs[0], *map(draft.constant, names, folded)]
    call = call_of(product)
    arguments = (*map(Operand, range(3)), *call.args[3:])
    draft.replace(product, attrs.evolve(call, args=arguments), inputs)
    output = normalization.outputs[0]
    draft.redirect(output, product.outputs[0], graph.readers(output))


STEPS: tuple[Step, ...] = (without_copies, with_linear_layers, with_normalization_folded)
