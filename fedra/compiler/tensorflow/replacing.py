"""Applies the transforms that users write, each of which replaces a node, on the driver."""

from typing import Any

import attrs
import tensorflow as tf

from fedra.backends.placing import PLUMBING
from fedra.compiler.config import Config, transform_of
from fedra.errors import TypeCheckError
from fedra.formats.tensorflow import graph_defs
from fedra.formats.tensorflow.nodes import Node
from fedra.graph import pruning
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.arguments import name_of
from fedra.language.computation import Computation
from fedra.language.tensorflow_leaves import straight_line_computation
from fedra.types import TensorType


@attrs.frozen
class Op:
    """The first argument of a user's transform. Calling it runs the node that is being replaced."""

    node: Node
    _graph: OpGraph

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != len(self.node.inputs):
            raise TypeCheckError(
                f"{self.node.name} takes {len(self.node.inputs)} inputs, but got {len(inputs)}."
            )
        leaf = pruning.isolated(self._graph, self.node)
        outputs = graph_defs.inline(leaf, list(map(tf.convert_to_tensor, inputs)))[0]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def transformed(graph: OpGraph, config: Config) -> OpGraph:
    draft, is_changed = Draft(graph), False
    for node in graph.nodes.values():
        transform = transform_of(node, config, callable)[1]
        if callable(transform) and node.op not in PLUMBING and node.outputs:
            leaf = _traced(graph, node, transform)
            results = draft.call(leaf, node.inputs, node.name, node.control_inputs)
            draft.replace(node, "IdentityN" if len(results) > 1 else "Identity", results)
            is_changed = True
    return draft.finish() if is_changed else graph


def _traced(graph: OpGraph, node: Node, transform: Any) -> Leaf:
    def replacement(*inputs: tf.Tensor) -> Any:
        first = () if isinstance(transform, Computation) else (Op(node, graph),)
        return transform(*first, *inputs)

    types = list(map(graph.type_of, node.inputs))
    leaf = tensorflow_leaf(straight_line_computation(replacement).specialize(*types))
    given, needed = leaf.type_signature.result.atoms, list(map(graph.type_of, node.outputs))
    if len(given) != len(needed) or not all(map(_could_be, given, needed)):
        raise TypeCheckError(
            f"The transform {name_of(transform)} gives {leaf.type_signature.result} for "
            f"{node.name}, which should give {', '.join(map(str, needed))}."
        )
    return leaf


def _could_be(given: Any, needed: Any) -> bool:
    return isinstance(given, TensorType) and graph_defs.spec_of(given).is_compatible_with(
        graph_defs.spec_of(needed)
    )
