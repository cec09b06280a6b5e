"""Gives products, convolutions and mean pooling to oneDNN's kernels, on a driver or a worker.

Where oneDNN is on, TensorFlow puts its kernels in the place of Eigen's, but not in the body of a
loop that the single-threaded executor runs. They are up to three times as quick, so this module
names them itself. Those names are not public. Without them, it uses the ordinary ops.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import _pywrap_util_port

from fedra.backends.tensorflow import array_ops
from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, nodes_in

_PRODUCTS = "BatchMatMulV2 Einsum MatMul"
# Max pooling is left out, because oneDNN's gradient of it aborts the process on an empty batch.
_OF_WINDOWS = """
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad Conv2D Conv2DBackpropFilter Conv2DBackpropInput
    Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput
"""
_ONEDNN_OPS = {
    **{op: f"_Mkl{op}" for op in _PRODUCTS.split()},
    **{op: f"_MklNative{op}" for op in _OF_WINDOWS.split()},
}
_ONEDNN_LABEL = b"MklNameChangeOp"


def is_on() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def has_onednn() -> bool:
    return is_on() and all(map(op_def_registry.get, _ONEDNN_OPS.values()))


def is_in(graph: GraphDef) -> bool:
    return any(node.op in _ONEDNN_OPS.values() for node in nodes_in(graph))


def with_onednn(graph: GraphDef) -> GraphDef:
    """A leaf's graph, with oneDNN's kernel for each op that has one."""
    changed = GraphDef()
    changed.CopyFrom(graph)
    for node in filter(_suits, changed.node):
        node.CopyFrom(node_for(node))
    return changed


def node_for(node: NodeDef) -> NodeDef:
    """A copy of a node with oneDNN's kernel, or the node itself if there is none for it."""
    if not _suits(node):
        return node
    op = _ONEDNN_OPS[node.op]
    known = {attribute.name for attribute in op_def_registry.get(op).attr}
    settings = {name: value for name, value in node.attr.items() if name in known}
    renamed = NodeDef(name=node.name, op=op, input=node.input, attr=settings)
    renamed.attr["_kernel"].s = _ONEDNN_LABEL
    return renamed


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
    node = node_for(result.op.node_def)
    inputs, attributes = list(result.op.inputs), dict(node.attr)
    (quick,) = result.graph.create_op(node.op, inputs, name="product", attrs=attributes).outputs
    quick.set_shape(result.shape)
    return quick


def _suits(node: NodeDef) -> bool:
    """Whether oneDNN has a kernel for a node, with its dtype, its windows and its padding."""
    if node.op not in _ONEDNN_OPS:
        return False
    settings = attributes_of(node)
    if "ksize" in settings:
        channels = 1 if settings["data_format"].startswith("NC") else -1
        sizes = (settings[name][at] for name in ("ksize", "strides") for at in (0, channels))
        if any(size != 1 for size in sizes):
            return False
    return settings["T"] == "float32" and settings.get("padding") != "EXPLICIT"


def _without_transpose(x: tf.Tensor) -> tuple[tf.Tensor, bool]:
    order: Any = tf.get_static_value(x.op.inputs[1]) if x.op.type == "Transpose" else None
    if order is None or x.op.control_inputs:
        return x, False
    *leading, rows, columns = range(len(order))
    return (x.op.inputs[0], True) if order.tolist() == [*leading, columns, rows] else (x, False)
