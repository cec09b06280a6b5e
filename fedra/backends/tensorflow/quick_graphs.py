"""Recognizes graphs that are quick enough to run on the event loop of a driver or a worker."""

import math
from typing import Any

import tensorflow as tf

from fedra.formats.tensorflow import graph_defs
from fedra.planner.steps import SMALL_TENSOR

_MOST_BYTES = 2**14
# The time that each of these takes depends only on the shapes of its tensors.
_PREDICTABLE_OPS = frozenset(
    """
    Abs AddN AddV2 All Any ArgMax ArgMin BiasAdd Cast Ceil ClipByValue ConcatV2 Const Cos DivNoNan
    Equal Exp ExpandDims Fill Floor FloorDiv FloorMod GatherV2 Greater GreaterEqual Identity
    IsFinite IsNan Less LessEqual Log LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min
    Minimum Mul Neg NoOp NotEqual OneHot OnesLike Pack Placeholder Prod RealDiv Relu Reshape Round
    Rsqrt SelectV2 Shape Sigmoid Sign Sin Size Softmax Sqrt Square SquaredDifference Squeeze
    StridedSlice Sub Sum Tanh Transpose Unpack ZerosLike
    """.split()  # noqa: SIM905
)


def is_quick(payload: bytes) -> bool:
    """Whether a leaf's graph is only a few predictable ops on small tensors."""
    if len(payload) > _MOST_BYTES:
        return False
    definition = graph_defs.parse(payload)
    for node in definition.node:
        # `_output_shapes` would override the shapes that TensorFlow infers, and it could be wrong.
        if node.op not in _PREDICTABLE_OPS or "_output_shapes" in node.attr:
            return False
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(definition)
    return all(is_small(tensor.shape) for op in graph.get_operations() for tensor in op.outputs)


def is_small(shape: Any) -> bool:
    dims = tf.TensorShape(shape)
    return dims.is_fully_defined() and math.prod(dims) <= SMALL_TENSOR
