"""Gives products, convolutions and mean pooling to oneDNN's kernels, on a driver or a worker.

TensorFlow puts these kernels in the place of Eigen's, but only on newer processors, and not in the
body of a loop that the single-threaded executor runs. They are up to three times as quick, so this
module names them itself. Those names are not public. Without them, it uses the ordinary ops.
"""

import os
import platform
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import op_def_registry
from tensorflow.python.util import _pywrap_util_port

from fedra.backends.tensorflow import array_ops
from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.protos import GraphDef, nodes_in

_PRODUCTS = ("BatchMatMulV2", "Einsum", "MatMul")
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# Max pooling is left out, because oneDNN's gradient of it aborts the process on an empty batch.
_OF_WINDOWS = """
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad Conv2DBackpropFilter Conv2DBackpropInput
    Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput
"""
_ONEDNN_OPS = {
    **{op: f"_Mkl{op}" for op in _PRODUCTS},
    **{op: f"_MklNative{op}" for op in (*_CONVOLUTIONS, *_OF_WINDOWS.split())},
}
_LABEL = {"_kernel": AttrValue(s=b"MklNameChangeOp")}


def is_on() -> bool:
    """Whether TensorFlow itself chooses oneDNN's kernels."""
    return _pywrap_util_port.IsMklEnabled()


def is_for_loops() -> bool:
    """Whether fused loops get oneDNN's kernels. On any x86 they do, unless the user has chosen."""
    is_default = platform.machine() == "x86_64" and "TF_ENABLE_ONEDNN_OPTS" not in os.environ
    return (is_default or is_on()) and all(map(op_def_registry.get, _ONEDNN_OPS.values()))


def is_in(graph: GraphDef) -> bool:
    return any(node.op in _ONEDNN_OPS.values() for node in nodes_in(graph))


def replace(ops: Iterable[tf.Operation]) -> None:
    """Has what reads these ops read oneDNN's kernel instead, for each op that has one."""
    for op in filter(_suits, ops):
        (result,), (quick,) = op.outputs, outputs_of(op)
        for reader in result.consumers():
            for at in [at for at, x in enumerate(reader.inputs) if x is result]:
                reader._update_input(at, quick)


def outputs_of(op: tf.Operation) -> Sequence[tf.Tensor]:
    """An op's outputs, from oneDNN's kernel if it has one. TensorFlow drops an op left unread."""
    if not _suits(op):
        return op.outputs
    (result,), name = op.outputs, _ONEDNN_OPS[op.type]
    known = {attribute.name for attribute in op_def_registry.get(name).attr}
    settings = {key: value for key, value in op.node_def.attr.items() if key in known}
    with tf.control_dependencies(op.control_inputs):
        added = op.graph.create_op(name, list(op.inputs), name="onednn", attrs=settings | _LABEL)
    (quick,) = added.outputs
    quick.set_shape(result.shape)
    if op.type in _CONVOLUTIONS and result.shape[0] is None:
        # For an empty batch, the kernel's result has the shape of its input.
        with tf.control_dependencies([added]):  # This puts the shape in a loop of TensorFlow 1.
            quick = tf.reshape(quick, [-1, *result.shape[1:]])
        quick.op._set_attr("_grappler_do_not_remove", AttrValue(b=True))
    return [quick]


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
    is_quicker = uses_onednn and (result.op.type == "MatMul" or has_few_shapes)
    return outputs_of(result.op)[0] if is_quicker else result


def _suits(op: tf.Operation) -> bool:
    """Whether oneDNN has a kernel for an op, with its dtype, its windows and its padding."""
    if op.type not in _ONEDNN_OPS:
        return False
    if op.type in _CONVOLUTIONS:
        shape = op.outputs[0].shape
        if shape.rank is None or shape[0] == 0 or not all(shape[1:]):
            return False  # The shape of an empty result could not be put right.
    settings = attributes_of(op.node_def)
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
