"""Chooses TensorFlow's kernels for matrix products, on a driver or a worker.

Where oneDNN is on, TensorFlow puts its kernels in the place of Eigen's, but not in the body of a
loop that the single-threaded executor runs. They are up to three times as quick, so this module
names them itself. Those names are not public. Without them, it uses the ordinary ops.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import _pywrap_util_port

from fedra.backends.tensorflow import array_ops
from fedra.formats.tensorflow.protos import GraphDef, NodeDef

_ONEDNN_OPS = {"MatMul": "_MklMatMul", "BatchMatMulV2": "_MklBatchMatMulV2"}
_ONEDNN_LABEL = b"MklNameChangeOp"


def has_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled() and all(map(op_def_registry.get, _ONEDNN_OPS.values()))


def with_onednn(graph: GraphDef) -> GraphDef:
    """A leaf's graph, with oneDNN's kernel for each product of two matrices."""
    changed = GraphDef()
    changed.CopyFrom(graph)
    for node in changed.node:
        if node.op == "MatMul":
            _give_to_onednn(node)
    return changed


def product(x: tf.Tensor, y: tf.Tensor, uses_onednn: bool, has_few_shapes: bool) -> tf.Tensor:
    """A product of array code, which reads a transposed matrix where it is.

    Args:
        has_few_shapes: Whether stacks of matrices may go to oneDNN, which takes a millisecond to
            prepare for each new shape of those.
    """
    if x.dtype not in (tf.float32, tf.float64):
        return array_ops.OPS["matmul"](x, y)
    if x.shape.rank > 2 and y.shape.rank == 2 and x.shape[-1] and y.shape[1]:
        rows = product(tf.reshape(x, [-1, x.shape[-1]]), y, uses_onednn, has_few_shapes)
        stack = tf.reshape(rows, tf.concat([tf.shape(x)[:-1], y.shape[1:]], 0))
        stack.set_shape([*x.shape[:-1], y.shape[1]])
        return stack
    (x, is_x_flipped), (y, is_y_flipped) = map(_without_transpose, (x, y))
    result = tf.matmul(x, y, is_x_flipped, is_y_flipped)
    if not uses_onednn or not (result.op.type == "MatMul" or has_few_shapes):
        return result
    node = NodeDef(op=result.op.type, attr=result.op.node_def.attr)
    _give_to_onednn(node)
    inputs, attributes = list(result.op.inputs), dict(node.attr)
    (quick,) = result.graph.create_op(node.op, inputs, name="product", attrs=attributes).outputs
    quick.set_shape(result.shape)
    return quick


def _give_to_onednn(node: NodeDef) -> None:
    if node.op in _ONEDNN_OPS and node.attr["T"].type == tf.float32.as_datatype_enum:
        node.op = _ONEDNN_OPS[node.op]
        known = {attribute.name for attribute in op_def_registry.get(node.op).attr}
        for name in set(node.attr) - known:
            del node.attr[name]
        node.attr["_kernel"].s = _ONEDNN_LABEL


def _without_transpose(x: tf.Tensor) -> tuple[tf.Tensor, bool]:
    order: Any = tf.get_static_value(x.op.inputs[1]) if x.op.type == "Transpose" else None
    if order is None or x.op.control_inputs:
        return x, False
    *leading, rows, columns = range(len(order))
    return (x.op.inputs[0], True) if order.tolist() == [*leading, columns, rows] else (x, False)
