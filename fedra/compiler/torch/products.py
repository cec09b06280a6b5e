"""Describes the linear layers and convolutions that XNNPACK can run in int8, on the driver."""

import torch

from fedra.compiler.torch.nodes import call_of
from fedra.formats.tensorflow.nodes import Node

aten = torch.ops.aten

# For each, the axis of its weights that has the output channels, and the rank of a batch.
_PRODUCTS = {
    aten.linear.default: (0, 2),
    aten.conv1d.default: (0, 3),
    aten.conv1d.padding: (0, 3),
    aten.conv2d.default: (0, 4),
    aten.conv2d.padding: (0, 4),
    aten.conv_transpose2d.input: (1, 4),
}
_OUTPUT_PADDING, _GROUPS = 5, 6


def channel_axis(node: Node) -> int | None:
    """The axis of a product's weights that has the output channels, or None for any other node."""
    call = call_of(node)
    if call.function not in _PRODUCTS or node.dtypes != ("float32",):
        return None
    axis = _PRODUCTS[call.function][0]
    if axis == 1:
        padding, groups = (*call.args[_OUTPUT_PADDING : _GROUPS + 1], None, None)[:2]
        if any(padding or ()) or groups not in (None, 1):
            return None
    return axis


def has_channels_second(node: Node) -> bool:
    """Whether a node is a product whose output has its channels where batch normalization does."""
    call = call_of(node)
    return channel_axis(node) is not None and len(call.shape) == _PRODUCTS[call.function][1]
