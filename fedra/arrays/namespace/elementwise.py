"""The standard's functions that work entry by entry, which the driver traces array code with."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.arrays import extensions, promotion
from fedra.arrays.array import Array, apply, promoted, to_array
from fedra.arrays.primitives import BOOL
from fedra.types import dtypes

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip


def _primitives(
    names: str, widen: Callable[[np.dtype], np.dtype] = np.dtype
) -> list[Callable[..., Array]]:
    """For each name, a function that promotes its operands and applies that primitive."""

    def function_for(name: str) -> Callable[..., Array]:
        return lambda *operands: apply(name, *promoted(*operands, widen=widen))

    return list(map(function_for, names.split()))


def _rounding(name: str) -> Callable[[Any], Array]:
    return lambda x: (
        to_array(x) if dtypes.is_integer(to_array(x).dtype) else apply(name, to_array(x))
    )


abs, negative, sign = _primitives("abs negative sign")  # noqa: A001
add, subtract, multiply, pow = _primitives("add subtract multiply pow")  # noqa: A001
remainder, maximum, minimum = _primitives("remainder maximum minimum")
equal, less, less_equal = _primitives("equal less less_equal")
bitwise_and, bitwise_or, bitwise_xor = _primitives("bitwise_and bitwise_or bitwise_xor")
bitwise_left_shift, bitwise_right_shift = _primitives("bitwise_left_shift bitwise_right_shift")
(bitwise_invert,) = _primitives("bitwise_invert")
logical_and, logical_or = _primitives("bitwise_and bitwise_or", lambda _: BOOL)
logical_not, logical_xor = _primitives("bitwise_invert bitwise_xor", lambda _: BOOL)
divide, sqrt, atan2 = _primitives("divide sqrt atan2", promotion.floating)
exp, expm1, log, log1p = _primitives("exp expm1 log log1p", promotion.floating)
sin, cos, tan, asin, acos, atan = _primitives("sin cos tan asin acos atan", promotion.floating)
sinh, cosh, tanh = _primitives("sinh cosh tanh", promotion.floating)
asinh, acosh, atanh = _primitives("asinh acosh atanh", promotion.floating)
floor, ceil, round = map(_rounding, ["floor", "ceil", "round"])  # noqa: A001


def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    return apply("where", to_array(condition), *promoted(x1, x2))


def positive(x: Any, /) -> Array:
    return to_array(x)


def floor_divide(x1: Any, x2: Any, /) -> Array:
    """For floats it is the floor of the rounded quotient. NumPy's own gives 14 for `1.5 // 0.1`."""
    x1, x2 = promoted(x1, x2)
    return apply("floor_divide", x1, x2) if dtypes.is_integer(x1.dtype) else floor(x1 / x2)


def square(x: Any, /) -> Array:
    return multiply(x, x)


def reciprocal(x: Any, /) -> Array:
    return divide(1, x)


def not_equal(x1: Any, x2: Any, /) -> Array:
    return ~equal(x1, x2)


def greater(x1: Any, x2: Any, /) -> Array:
    return less(x2, x1)


def greater_equal(x1: Any, x2: Any, /) -> Array:
    return less_equal(x2, x1)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    x = to_array(x)
    x = x if min is None else maximum(x, to_array(min, x.dtype))
    return x if max is None else minimum(x, to_array(max, x.dtype))


def trunc(x: Any, /) -> Array:
    return where(less(x, 0), ceil(x), floor(x))


def log2(x: Any, /) -> Array:
    return log(x) / math.log(2)


def log10(x: Any, /) -> Array:
    return log(x) / math.log(10)


def logaddexp(x1: Any, x2: Any, /) -> Array:
    x1, x2 = promoted(x1, x2, widen=promotion.floating)
    gap = where(x1 == x2, 0, abs(x1 - x2))  # Equal infinities differ by NaN.
    return maximum(x1, x2) + log1p(exp(-gap))


def hypot(x1: Any, x2: Any, /) -> Array:
    x1, x2 = map(abs, promoted(x1, x2, widen=promotion.floating))
    longer = maximum(x1, x2)  # Dividing by it keeps the square from overflowing.
    length = longer * sqrt(1 + square(extensions.divide_or_zero(minimum(x1, x2), longer)))
    return where(isinf(x1) | isinf(x2), math.inf, length)


def isnan(x: Any, /) -> Array:
    return not_equal(x, x)


def isinf(x: Any, /) -> Array:
    return ~(isfinite(real(x)) | isnan(real(x))) | ~(isfinite(imag(x)) | isnan(imag(x)))


def isfinite(x: Any, /) -> Array:
    x = to_array(x)
    if x.dtype.kind == "c":
        return isfinite(real(x)) & isfinite(imag(x))
    return apply("isfinite", x) if dtypes.is_floating(x.dtype) else x == x


def signbit(x: Any, /) -> Array:
    x = to_array(x)
    return extensions.bitcast(x, f"int{8 * x.dtype.itemsize}") < 0


def copysign(x1: Any, x2: Any, /) -> Array:
    x1, x2 = promoted(x1, x2, widen=promotion.floating)
    return where(signbit(x2), -abs(x1), abs(x1))


def real(x: Any, /) -> Array:
    x = to_array(x)
    return apply("real", x) if x.dtype.kind == "c" else x


def imag(x: Any, /) -> Array:
    x = to_array(x)
    return apply("imag", x) if x.dtype.kind == "c" else apply("broadcast", to_array(0, x.dtype), x)


def conj(x: Any, /) -> Array:
    x = to_array(x)
    return apply("conj", x) if x.dtype.kind == "c" else x
