"""Replaces the gradient of max pooling by a quicker one, on a driver or a worker.

The result is the same. On a CPU, TensorFlow's own kernel handles one number at a time and takes a
quarter of a small CNN's training. In a fused loop, it does so even where oneDNN is on.
"""

from typing import Any

import tensorflow as tf

from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.formats.tensorflow.graph_defs import EFFECTS, INPUT, OUTPUT
from fedra.formats.tensorflow.nodes import Node
from fedra.graph.rewriting import Draft
from fedra.graph.structure import OpGraph
from fedra.ir.leaf import Leaf
from fedra.planner.steps import SMALL_TENSOR
from fedra.types import FunctionType, StructType, TensorType

_OP = "MaxPoolGrad"
_LARGEST_WINDOW = 9


def with_quick_gradients(leaf: Leaf) -> Leaf:
    if _OP.encode() not in leaf.payload:
        return leaf
    graph = OpGraph(leaf)
    if any(node.op.endswith("Enter") for node in graph.nodes.values()):
        return leaf  # In a loop of TensorFlow 1, new constants would be in the wrong frame.
    draft = Draft(graph)
    for node in graph.nodes.values():
        if node.op == _OP and (quick := _replacement(graph, node)):
            images, _, gradient = node.inputs
            results = draft.call(quick, [images, gradient], node.name, node.control_inputs)
            draft.replace(node, "Identity", results)
    return draft.finish().leaf


def _replacement(graph: OpGraph, node: Node) -> Leaf | None:
    """A leaf to replace a `MaxPoolGrad` node, or None unless small windows tile large images.

    The leaf takes the images and the gradient of the pooled images.
    """
    images, settings = graph.type_of(node.inputs[0]), node.attributes
    if not isinstance(images, TensorType) or images.shape is None or None in images.shape[1:]:
        return None
    shape: Any = images.shape
    _, height, width, channels = shape
    across_batch, rows, columns, across_channels = settings["ksize"]
    if not (
        node.dtypes == ("float32",)
        and settings["data_format"] == "NHWC"
        and settings["strides"] == settings["ksize"]
        and across_batch == across_channels == 1
        and 1 < rows * columns <= _LARGEST_WINDOW
        and height * width * channels > SMALL_TENSOR
        and (
            settings["padding"] == "VALID"
            or (settings["padding"] == "SAME" and height % rows == width % columns == 0)
        )
    ):
        return None
    pooled = TensorType(images.dtype, (shape[0], height // rows, width // columns, channels))
    with tf.Graph().as_default() as built:
        inputs = [
            tf.compat.v1.placeholder(tf.float32, type_.shape, INPUT.format(index))
            for index, type_ in enumerate([images, pooled])
        ]
        tf.identity(_gradient(inputs[0], inputs[1], rows, columns), OUTPUT.format(0))
        tf.no_op(EFFECTS)
    signature = FunctionType(StructType([images, pooled]), images)
    return Leaf(_OP, signature, TENSORFLOW_FORMAT, built.as_graph_def().SerializeToString())


def _gradient(images: tf.Tensor, pooled: tf.Tensor, rows: int, columns: int) -> tf.Tensor:
    """Gives each window's gradient to the first of its largest entries."""
    _, height, width, channels = images.shape
    kept_height, kept_width = height - height % rows, width - width % columns
    line = kept_width * channels
    # Splitting and joining matrices copies contiguous memory, which strided slices would not.
    lines = tf.split(tf.reshape(images[:, :kept_height, :kept_width], [-1, rows * line]), rows, 1)
    best, *others = (
        entries
        for each in lines
        for entries in tf.split(tf.reshape(each, [-1, columns * channels]), columns, 1)
    )
    is_new_best = []
    for entries in others:
        is_new_best.append(best < entries)
        best = _select(is_new_best[-1], entries, best)
    remaining = tf.reshape(pooled, [-1, channels])
    zeros, shares = tf.zeros_like(remaining), []
    for is_chosen in reversed(is_new_best):
        shares.append(_select(is_chosen, remaining, zeros))
        remaining = _select(is_chosen, zeros, remaining)
    shares = [remaining, *reversed(shares)]
    lines = [
        tf.reshape(tf.concat(shares[start : start + columns], 1), [-1, line])
        for start in range(0, len(shares), columns)
    ]
    kept = tf.reshape(tf.concat(lines, 1), [-1, kept_height, kept_width, channels])
    return tf.pad(kept, [[0, 0], [0, height - kept_height], [0, width - kept_width], [0, 0]])


def _select(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.Select(condition=condition, x=chosen, y=otherwise)  # It never broadcasts.
