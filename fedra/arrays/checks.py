"""Adds checks for the values that a primitive is not defined for, before a backend gets a graph.

Each library has its own answer for an index out of range or a division by zero: an error, a wrong
number, or a crash. With these checks all of them fail alike. A backend may look at a check only
afterwards, so the bad value is also replaced by a harmless one.
"""

from collections.abc import Callable

import numpy as np

from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, apply
from fedra.arrays.graph import Graph, Node
from fedra.errors import InvalidValueError
from fedra.types import dtypes


def with_checks(graph: Graph) -> Graph:
    """A graph with the same results, in which every primitive gets only values that it takes."""
    return graph.rewritten(_with_check) if graph.primitives & _RULES.keys() else graph


def _with_check(node: Node, operands: list[Node]) -> Node:
    return _RULES.get(node.primitive, _unchanged)(node, *map(Array, operands)).node


def _unchanged(node: Node, *operands: Array) -> Array:
    return apply(node.primitive, *operands, **node.options)


def _valid(x: Array, is_valid: Array, harmless: int, message: str) -> Array:
    return extensions.checked(xp.where(is_valid, x, harmless), is_valid, message, InvalidValueError)


def _is_constant_within(x: Array, least: float, most: float) -> bool:
    value = x.node.options.get("value")
    return value is not None and bool(((value >= least) & (value <= most)).all())


def _division(node: Node, x: Array, divisor: Array) -> Array:
    if not dtypes.is_integer(x.dtype) or _is_constant_within(divisor, 1, np.inf):
        return _unchanged(node, x, divisor)
    divisor = _valid(divisor, divisor != 0, 1, "An integer is divided by zero.")
    if x.dtype.kind == "u":
        return _unchanged(node, x, divisor)
    # The least integer divided by -1 makes the processor trap.
    result = _unchanged(node, x, xp.where(divisor == -1, 1, divisor))
    return xp.where(divisor == -1, -result, result)


def _power(node: Node, x: Array, exponent: Array) -> Array:
    if exponent.dtype.kind == "i" and not _is_constant_within(exponent, 0, np.inf):
        message = "An integer is raised to a negative power. Cast it to a float first."
        exponent = _valid(exponent, exponent >= 0, 0, message)
    return _unchanged(node, x, exponent)


def _shift(node: Node, x: Array, bits: Array) -> Array:
    width = 8 * x.dtype.itemsize
    if not _is_constant_within(bits, 0, width - 1):
        message = f"A shift of {x.dtype} must be by 0 to {width - 1} bits."
        bits = _valid(bits, (bits >= 0) & (bits < width), 0, message)
    return _unchanged(node, x, bits)


def _take(node: Node, x: Array, indices: Array) -> Array:
    size = extensions.count(x, node.options["axis"])
    indices = xp.where(indices < 0, indices + size, indices)
    is_valid = (indices >= 0) & (indices < size)
    return _unchanged(node, x, _valid(indices, is_valid, 0, "An index is out of range."))


def _bincount(node: Node, x: Array) -> Array:
    is_valid = (x >= 0) & (x < node.options["length"])
    return _unchanged(node, _valid(x, is_valid, 0, "A number to count is out of range."))


def _extreme(node: Node, x: Array) -> Array:
    axes = node.options.get("axes") or (node.options["axis"],)
    if not all(x.shape[axis] for axis in axes):
        message = f"An empty array has no {node.primitive}."
        x = extensions.checked(x, extensions.count(x, axes) > 0, message, InvalidValueError)
    return _unchanged(node, x)


_RULES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["floor_divide", "remainder"], _division),
    **dict.fromkeys(["bitwise_left_shift", "bitwise_right_shift"], _shift),
    **dict.fromkeys(["min", "max", "argmin", "argmax"], _extreme),
    "pow": _power,
    "take": _take,
    "bincount": _bincount,
}
