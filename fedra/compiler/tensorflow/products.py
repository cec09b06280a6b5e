"""Describes matrix products and convolutions for the compiler, on the driver.

The compiler calls both kinds of op products. This module knows which inputs they multiply, and how
their weights are laid out.
"""

from fedra.formats.tensorflow.nodes import Node

_MATRIX_PRODUCTS = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "MatMul")
# The axes of the filter along which output channels lie.
_CONVOLUTIONS = {
    "Conv2D": (3,),
    "Conv3D": (4,),
    "DepthwiseConv2dNative": (2, 3),
    "Conv2DBackpropInput": (2,),
}


def factors_of(node: Node) -> tuple[int, ...]:
    """The positions of the inputs that a node multiplies. Only a float32 product has any."""
    is_product = node.op in (*_MATRIX_PRODUCTS, *_CONVOLUTIONS, "Einsum") and len(node.inputs) > 1
    if not is_product or node.dtypes != ("float32",):
        return ()
    return (1, 2) if node.op == "Conv2DBackpropInput" else (0, 1)


def has_channels_last(node: Node) -> bool:
    """Whether the last axis of a product's output holds its second input's output channels."""
    if not factors_of(node) or node.op == "Einsum":
        return False
    return str(node.attributes.get("data_format", "C")).endswith("C")


def output_axes(node: Node, position: int, rank: int) -> tuple[int, ...]:
    """The axes of the constant input at a position that the product does not sum over."""
    settings = node.attributes
    if node.op in _CONVOLUTIONS:
        return _CONVOLUTIONS[node.op] if position == 1 else (0,)
    if node.op == "Einsum":
        operands, _, result = settings["equation"].partition("->")
        labels = operands.split(",")[position]
        labels = labels.replace("...", "." * (rank - len(labels) + 3))
        return tuple(axis for axis, label in enumerate(labels) if label in result)
    if position == 0:
        is_last = settings.get("transpose_a") or settings.get("adj_x")
    else:
        is_last = not (settings.get("transpose_b") or settings.get("adj_y"))
    return (rank - 1 if is_last else rank - 2,)
