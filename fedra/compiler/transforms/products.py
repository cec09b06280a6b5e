"""Matrix products and convolutions: which inputs they multiply, and how weights are laid out."""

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
    """The positions of the inputs that it multiplies. Other ops, and other dtypes, have none."""
    is_product = node.op in (*_MATRIX_PRODUCTS, *_CONVOLUTIONS, "Einsum") and len(node.inputs) > 1
    if not is_product or node.dtypes != ("float32",):
        return ()
    return (1, 2) if node.op == "Conv2DBackpropInput" else (0, 1)


def has_channels_last(node: Node) -> bool:
    """Whether the last axis of its output goes by the output channels of its second input."""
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
    flags = [("transpose_a", "adj_x"), ("transpose_b", "adj_y")][position]
    is_last = any(map(settings.get, flags)) != bool(position)
    return (rank - 1 if is_last else rank - 2,)
