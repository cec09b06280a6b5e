"""Finds and folds the tensors that do not depend on a model's inputs. It runs on the driver."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fedra.backends.protocol import Cancellation
from fedra.backends.tensorflow import TensorFlow
from fedra.compiler.graphs import SMALL_CONSTANT
from fedra.formats.tensorflow import graph_defs
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph import pruning
from fedra.graph.filters import Filter
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.types import TensorType, dtypes


def constant_tensors(graph: OpGraph, excluded: Iterable[str] = ()) -> set[str]:
    """The tensors that can be computed from constants alone, without any `excluded` node."""
    found: set[str] = set()
    skipped = {*excluded, *map(node_of, graph.outputs)}
    for node in graph.nodes.values():
        if node.op == "Const" or (
            node.inputs
            and node.name not in skipped
            and found.issuperset(node.inputs)
            and set(dtypes.NAMES) >= set(node.dtypes)
            and not graph_defs.effect_of(node.op)
            and not graph.functions_of([graph.definitions[node.name]])
        ):
            found.update(node.outputs)
    return found


def evaluate(graph: OpGraph, tensors: Iterable[str]) -> dict[str, np.ndarray]:
    """The values of some constant tensors."""
    if not (wanted := list(dict.fromkeys(tensors))):
        return {}
    leaf = pruning.cut(graph, (), wanted, waits_for=lambda _: False)
    return dict(zip(wanted, TensorFlow().compile(leaf)((), Cancellation()), strict=True))


def folded(graph: OpGraph, leave_alone: Filter) -> OpGraph:
    """The graph with constant tensors precomputed, except those much larger than their inputs."""
    constant = constant_tensors(graph)
    excluded = [
        node.name
        for node in graph.nodes.values()
        if constant.intersection(node.outputs) and (leave_alone(node) or _grows(graph, node))
    ]
    constant = constant_tensors(graph, excluded)
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes.values():
        if constant.intersection(node.outputs):
            continue
        for tensor in node.inputs:
            if tensor in constant and graph.nodes[node_of(tensor)].op != "Const":
                readers.setdefault(tensor, []).append(node)
    draft = Draft(graph)
    for tensor, value in evaluate(graph, readers).items():
        draft.redirect(tensor, draft.constant(f"{node_of(tensor)}/folded", value), readers[tensor])
    return draft.finish() if readers else graph


def _grows(graph: OpGraph, node: Node) -> bool:
    def size(tensors: Sequence[str]) -> int:
        types = map(graph.type_of, tensors)
        return sum(math.prod(t.static_shape or ()) for t in types if isinstance(t, TensorType))

    return bool(node.inputs) and size(node.outputs) > max(SMALL_CONSTANT, size(node.inputs))
