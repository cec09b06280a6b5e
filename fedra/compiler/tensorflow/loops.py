"""Lets LiteRT convert a recurrent layer for any size of batch. It runs on the driver.

Such a layer writes each step's output to a list, whose declared shape has -1 for the batch. LiteRT
needs the real shape before the loop starts. That is the shape of the state that the loop is given.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedra.compiler.tensorflow import constants
from fedra.formats.tensorflow import graph_defs
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.tensorflow_leaves import straight_line_computation


def with_list_shapes(leaf: Leaf) -> Leaf:
    """The same leaf, in which each list of a loop's states is made with the shape of that state."""
    graph = OpGraph(leaf)
    if not (lists := list(_lists_of_states(graph))):
        return leaf
    draft = Draft(graph)
    for reserve, state in lists:
        shape_of = _shape_of.specialize(graph.type_of(state))
        (shape,) = draft.call(tensorflow_leaf(shape_of), [state], f"{reserve.name}/shape")
        draft.set_input(reserve, 0, shape)
    return draft.finish().leaf


@straight_line_computation
def _shape_of(x: tf.Tensor) -> tf.Tensor:
    return tf.shape(x)


def _lists_of_states(graph: OpGraph) -> Iterator[tuple[Node, str]]:
    """Each empty list of an open shape that a loop fills, and the first value of what fills it."""
    for loop in (node for node in graph.nodes.values() if node.op in graph_defs.LOOPS):
        for position, tensor in enumerate(loop.inputs):
            reserve = graph.nodes[node_of(tensor)]
            if reserve.op == "TensorListReserve" and _is_open(graph, reserve.inputs[0]):
                body = graph.functions[loop.attributes["body"]]
                if (state := _state_written_to(body, position)) is not None:
                    yield reserve, loop.inputs[state]


def _is_open(graph: OpGraph, shape: str) -> bool:
    is_constant = shape in constants.constant_tensors(graph)
    return is_constant and bool((constants.evaluate(graph, [shape])[shape] < 0).any())


def _state_written_to(body: Any, position: int) -> int | None:
    """The position of the loop's value that each step also writes to the list at `position`."""
    nodes = {node.name: node for node in body.node_def}

    def source_of(edge: str) -> str:
        while (node := nodes.get(node_of(edge))) is not None and node.op == "Identity":
            edge = node.input[0]
        return edge

    results = [source_of(body.ret[result.name]) for result in body.signature.output_arg]
    write = nodes.get(node_of(results[position]))
    if write is None or write.op != "TensorListSetItem":
        return None
    item = source_of(write.input[2])
    return results.index(item) if item in results else None
