"""Turns array code for one client into code for a group of them, on a driver or a worker.

An array that differs between the clients is *batched*: it has one more axis in front, with an entry
for each client. There is a rule for each primitive, which says what to do with batched operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fedra.arrays import primitives
from fedra.arrays.array import Array, apply, to_array
from fedra.arrays.graph import Node
from fedra.types import TensorType

# An array, and whether it is batched.
Operand = tuple[Array, bool]


def can_batch(node: Node) -> bool:
    return node.type.shape is not None and node.primitive in _RULES


def batched_type(type_: TensorType) -> TensorType:
    return TensorType(type_.dtype, (None, *primitives.shape_of(type_)))


def apply_rule(node: Node, operands: Sequence[Operand]) -> Operand:
    """A node for a group of clients, given that one or more of its operands are batched."""
    return _RULES[node.primitive](node, *operands)


def _again(node: Node, *operands: Array, **changes: Any) -> Array:
    return apply(node.primitive, *operands, **{**node.options, **changes})


def _with_rank(x: Array, rank: int) -> Array:
    """A batched array with axes of size 1 after its first, so that it broadcasts as it did."""
    while x.ndim <= rank:
        x = apply("expand_dims", x, axis=1)
    return x


def all_batched(operands: Sequence[Operand]) -> list[Array]:
    """The operands, with those that the clients share repeated for each of them."""
    group = apply("positions", next(x for x, is_batched in operands if is_batched), axis=0)
    return [
        x if is_batched else apply("broadcast", x, _with_rank(group, x.ndim))
        for x, is_batched in operands
    ]


def _broadcasting(node: Node, *operands: Operand) -> Operand:
    rank = len(primitives.shape_of(node.type))
    aligned = [_with_rank(x, rank) if is_batched else x for x, is_batched in operands]
    return _again(node, *aligned), True


def _along_axes(node: Node, *operands: Operand) -> Operand:
    options = node.options
    moved = {name: options[name] + 1 for name in ("axis", "kept") if name in options}
    if "axes" in options:
        first = (0,) if node.primitive == "permute_dims" else ()
        moved["axes"] = (*first, *(axis + 1 for axis in options["axes"]))
    return _again(node, *all_batched(operands), **moved), True


def _of_shape(node: Node, x: Operand) -> Operand:
    """The clients of a group have arrays of the same shapes, so they share the result."""
    return _again(node, x[0], axis=node.options["axis"] + 1), False


def _checked(node: Node, x: Operand, condition: Operand) -> Operand:
    return _again(node, x[0], condition[0]), x[1]


def _full(node: Node, x: Operand) -> Operand:
    shape = node.options["shape"]
    like = apply("full", to_array(False), shape=shape)
    return apply("broadcast", _with_rank(x[0], len(shape)), like), True


def _take(node: Node, x: Operand, indices: Operand) -> Operand:
    if not x[1] and node.options["axis"] == 0:
        return _again(node, x[0], indices[0]), True
    return _along_axes(node, x, indices)


_RULES: dict[str, Callable[..., Operand]] = {
    **dict.fromkeys([*primitives.ELEMENTWISE, "matmul", "constant"], _broadcasting),
    **dict.fromkeys(primitives.REDUCTIONS, _along_axes),
    **dict.fromkeys(["reshape", "expand_dims", "squeeze", "permute_dims"], _along_axes),
    **dict.fromkeys(["slice", "concat", "cumulative_sum", "cumulative_prod"], _along_axes),
    **dict.fromkeys(["argmin", "argmax", "sort", "argsort"], _along_axes),
    **dict.fromkeys(["size", "positions"], _of_shape),
    "checked": _checked,
    "full": _full,
    "take": _take,
}
