"""The primitives that array graphs are made of, each with the rule that gives its result's type.

Most are named as in the array API standard. They never promote dtypes: the namespace casts first. A
worker applies the same rules to a graph that it receives, so they trust none of their arguments.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedra.errors import ExecutionError, InvalidValueError, SumOverflowError, TypeCheckError
from fedra.types import TensorType, dtypes

Shape = tuple[int | None, ...]
Rule = Callable[..., TensorType]

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)
# The errors that the primitive `checked` can raise, by the names under which they are stored.
ERRORS = {error.__name__: error for error in (ExecutionError, InvalidValueError, SumOverflowError)}

_KINDS: dict[str, Callable[[np.dtype], bool]] = {
    "boolean": lambda dtype: dtype == BOOL,
    "integer": dtypes.is_integer,
    "integer or boolean": lambda dtype: dtype.kind in "iub",
    "real": dtypes.is_real,
    "real floating": dtypes.is_floating,
    "floating": dtypes.is_inexact,
    "complex": lambda dtype: dtype.kind == "c",
    "numeric": dtypes.is_numeric,
    "numeric or boolean": lambda dtype: dtype != dtypes.STRING,
    "any": lambda _: True,
}

RULES: dict[str, Rule] = {}
# Each entry of their result depends only on the same entry of each operand, after broadcasting.
ELEMENTWISE: set[str] = {"astype", "bitcast", "broadcast", "where"}
REDUCTIONS = {
    **dict.fromkeys(["sum", "prod"], "numeric"),
    **dict.fromkeys(["min", "max"], "real"),
    **dict.fromkeys(["all", "any"], "boolean"),
}


def result_type(primitive: str, operands: Sequence[TensorType], /, **options: Any) -> TensorType:
    try:
        return RULES[primitive](*operands, **options)
    except TypeCheckError as error:
        given = " and ".join(map(str, operands)) or "these options"
        raise TypeCheckError(f"{primitive} cannot take {given}: {error.message}.") from None


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    """The shape that arrays broadcast to. An unknown size is taken to fit any other."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result = []
    for sizes in itertools.zip_longest(*map(reversed, known), fillvalue=1):
        fixed = set(sizes) - {1, None}
        _require(len(fixed) < 2, "the shapes do not broadcast")
        result.append(fixed.pop() if fixed else None if None in sizes else 1)
    return tuple(reversed(result))


def shape_of(x: TensorType) -> Shape:
    if x.shape is None:
        raise TypeCheckError("the number of axes must be known. Declare it, or reshape first")
    return x.shape


def real_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise TypeCheckError(reason)


def _common_dtype(kind: str, *operands: TensorType) -> np.dtype:
    _require(len({x.dtype for x in operands}) == 1, "the dtypes differ")
    _require(_KINDS[kind](operands[0].dtype), f"it needs {kind} arrays. Cast with xp.astype")
    return operands[0].dtype


def _check_axis(x: TensorType, axis: Any, extra: int = 0) -> None:
    is_valid = type(axis) is int and 0 <= axis < len(shape_of(x)) + extra
    _require(is_valid, f"there is no axis {axis!r:.20}")


def _check_sizes(shape: Any, least: int = 0) -> None:
    is_valid = type(shape) is tuple and all(type(size) is int and size >= least for size in shape)
    _require(is_valid, f"{shape!r:.80} is not a shape")


def _without(shape: Shape, *axes: int) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _merged(*shapes: Shape) -> Shape:
    """What is known of a shape that several arrays must all have."""
    _require(len(set(map(len, shapes))) == 1, "the numbers of axes differ")
    fixed = [set(sizes) - {None} for sizes in zip(*shapes, strict=True)]
    _require(all(len(sizes) < 2 for sizes in fixed), "the shapes differ")
    return tuple(next(iter(sizes), None) for sizes in fixed)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _elementwise(
    names: str, arity: int, kind: str, result: Callable[[np.dtype], np.dtype] = np.dtype
) -> None:
    @_rule(*names.split())
    def rule(*operands: TensorType) -> TensorType:
        _require(len(operands) == arity, f"it takes {arity} operands")
        dtype = result(_common_dtype(kind, *operands))
        return TensorType(dtype, broadcast_shapes(*(x.shape for x in operands)))

    ELEMENTWISE.update(names.split())


_elementwise("negative sign", 1, "numeric")
_elementwise("abs", 1, "numeric", real_dtype)
_elementwise("real imag", 1, "complex", real_dtype)
_elementwise("conj", 1, "complex")
_elementwise("exp expm1 log log1p sqrt sin cos tan sinh cosh tanh", 1, "floating")
# `ndtri` is the inverse of the standard normal distribution function.
_elementwise("asin acos atan asinh acosh atanh floor ceil round ndtri", 1, "real floating")
_elementwise("isfinite", 1, "real floating", lambda _: BOOL)
_elementwise("bitwise_invert", 1, "integer or boolean")
# `scale` is a product that is zero wherever its second operand is, even if the first is NaN.
_elementwise("add subtract multiply pow scale", 2, "numeric")
_elementwise("divide", 2, "floating")
_elementwise("atan2", 2, "real floating")
_elementwise("remainder maximum minimum", 2, "real")
_elementwise("equal", 2, "numeric or boolean", lambda _: BOOL)
_elementwise("less less_equal", 2, "real", lambda _: BOOL)
_elementwise("bitwise_and bitwise_or bitwise_xor", 2, "integer or boolean")
_elementwise("floor_divide bitwise_left_shift bitwise_right_shift", 2, "integer")


@_rule("constant")
def _constant(*, value: np.ndarray) -> TensorType:
    _require(type(value) is np.ndarray and not value.dtype.hasobject, "it needs numbers")
    return TensorType(value.dtype, value.shape)


@_rule("full")
def _full(x: TensorType, *, shape: tuple[int, ...]) -> TensorType:
    """An array of a fixed shape, filled with the scalar `x`."""
    _check_sizes(shape)
    _require(x.shape == (), "the value must be a scalar")
    return TensorType(_common_dtype("numeric or boolean", x), shape)


@_rule("broadcast")
def _broadcast(x: TensorType, other: TensorType) -> TensorType:
    """`x`, broadcast against an array of which only the shape matters."""
    return TensorType(x.dtype, broadcast_shapes(x.shape, other.shape))


@_rule("where")
def _where(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    _common_dtype("boolean", condition)
    return TensorType(
        _common_dtype("any", x, y), broadcast_shapes(condition.shape, x.shape, y.shape)
    )


@_rule("astype")
def _astype(x: TensorType, *, dtype: str) -> TensorType:
    result = TensorType(dtype, x.shape)
    _require(dtypes.STRING not in (x.dtype, result.dtype), "text needs a tf_computation")
    _require(x.dtype.kind != "c" or result.dtype.kind == "c", "take xp.real or xp.abs first")
    return result


@_rule("bitcast")
def _bitcast(x: TensorType, *, dtype: str) -> TensorType:
    """The same bits, read as another dtype."""
    result = TensorType(dtype, x.shape)
    _common_dtype("real", x), _common_dtype("real", result)
    _require(x.dtype.itemsize == result.dtype.itemsize, "the dtypes differ in size")
    return result


@_rule("checked")
def _checked(x: TensorType, condition: TensorType, *, error: str, message: str) -> TensorType:
    """`x`, if the condition holds for every entry. Otherwise the run fails with that error."""
    _common_dtype("boolean", condition)
    _require(error in ERRORS and type(message) is str and message.isprintable(), "bad error")
    return x


@_rule("reshape")
def _reshape(x: TensorType, *, kept: int, shape: tuple[int, ...]) -> TensorType:
    """`x` with its first `kept` axes, and then the rest in a shape that may have one -1."""
    _check_sizes(shape, least=-1)
    known = math.prod(size for size in shape if size >= 0)
    _require(shape.count(-1) < (2 if known else 1), f"the shape {shape} is ambiguous")
    if x.shape is None and kept == 0:
        return TensorType(x.dtype, [None if size < 0 else size for size in shape])
    _check_axis(x, kept, extra=1)
    rest, missing = TensorType(x.dtype, shape_of(x)[kept:]).static_shape, None
    if rest is not None:
        missing = math.prod(rest) // known if -1 in shape else 1
        _require(missing * known == math.prod(rest), f"it does not fit the shape {shape}")
    return TensorType(x.dtype, [*shape_of(x)[:kept], *(missing if s < 0 else s for s in shape)])


@_rule("expand_dims")
def _expand_dims(x: TensorType, *, axis: int) -> TensorType:
    _check_axis(x, axis, extra=1)
    return TensorType(x.dtype, (*shape_of(x)[:axis], 1, *shape_of(x)[axis:]))


@_rule("squeeze")
def _squeeze(x: TensorType, *, axis: int) -> TensorType:
    _check_axis(x, axis)
    _require(shape_of(x)[axis] == 1, f"the size of axis {axis} is not known to be 1")
    return TensorType(x.dtype, _without(shape_of(x), axis))


@_rule("permute_dims")
def _permute_dims(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    _check_sizes(axes)
    _require(sorted(axes) == list(range(len(shape_of(x)))), f"{axes} is not an order of its axes")
    return TensorType(x.dtype, [shape_of(x)[axis] for axis in axes])


@_rule("slice")
def _slice(x: TensorType, *, axis: int, start: Any, stop: Any, step: int) -> TensorType:
    _check_axis(x, axis)
    bounds = [bound for bound in (start, stop) if bound is not None]
    is_valid = all(type(n) is int and abs(n) < 2**62 for n in (*bounds, step)) and step
    _require(is_valid, "a slice needs Python integers, and a step that is not 0")
    size = shape_of(x)[axis]
    length = None if size is None else len(range(size)[start:stop:step])
    return TensorType(x.dtype, _with_size(shape_of(x), axis, length))


@_rule("concat")
def _concat(*parts: TensorType, axis: int) -> TensorType:
    dtype = _common_dtype("any", *parts)
    for part in parts:
        _check_axis(part, axis)
    shape = _merged(*(_with_size(shape_of(part), axis, None) for part in parts))
    sizes: list[Any] = [shape_of(part)[axis] for part in parts]
    return TensorType(dtype, _with_size(shape, axis, None if None in sizes else sum(sizes)))


@_rule("append")
def _append(x: TensorType, rows: TensorType) -> TensorType:
    """Like `concat` on the first axis, but it does not copy `x` if there are no rows to add."""
    return _concat(x, rows, axis=0)


@_rule("take")
def _take(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    """The entries of `x` along an axis. The axes before that one are shared with the indices."""
    _check_axis(x, axis)
    _require(indices.dtype == INDEX, "the indices must be int64")
    shared = _merged(shape_of(x)[:axis], shape_of(indices)[:axis])
    return TensorType(x.dtype, (*shared, *shape_of(indices)[axis:], *shape_of(x)[axis + 1 :]))


@_rule("compress")
def _compress(x: TensorType, mask: TensorType) -> TensorType:
    """The rows of `x` for which the mask is true."""
    _common_dtype("boolean", mask)
    _check_axis(x, 0)
    _merged(shape_of(x)[:1], shape_of(mask))
    return TensorType(x.dtype, (None, *shape_of(x)[1:]))


@_rule("size")
def _size(x: TensorType, *, axis: int) -> TensorType:
    _check_axis(x, axis)
    return TensorType(INDEX)


@_rule("positions")
def _positions(x: TensorType, *, axis: int) -> TensorType:
    """The numbers from 0 up to the size of an axis."""
    _check_axis(x, axis)
    return TensorType(INDEX, [shape_of(x)[axis]])


def _reduction(kind: str) -> Rule:
    def rule(x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
        _check_sizes(axes)
        for axis in axes:
            _check_axis(x, axis)
        _require(axes and len(set(axes)) == len(axes), "it needs one or more distinct axes")
        return TensorType(_common_dtype(kind, x), _without(shape_of(x), *axes))

    return rule


RULES.update({name: _reduction(kind) for name, kind in REDUCTIONS.items()})


@_rule("argmin", "argmax")
def _arg_extreme(x: TensorType, *, axis: int) -> TensorType:
    return TensorType(INDEX, _reduction("real")(x, axes=(axis,)).shape)


@_rule("cumulative_sum", "cumulative_prod")
def _cumulative(x: TensorType, *, axis: int) -> TensorType:
    _check_axis(x, axis)
    return TensorType(_common_dtype("numeric", x), x.shape)


@_rule("sort")
def _sort(x: TensorType, *, axis: int) -> TensorType:
    _check_axis(x, axis)
    return TensorType(_common_dtype("real", x), x.shape)


@_rule("argsort")
def _argsort(x: TensorType, *, axis: int) -> TensorType:
    """The positions of the entries in rising order. Equal ones keep their order."""
    return TensorType(INDEX, _sort(x, axis=axis).shape)


@_rule("searchsorted")
def _searchsorted(edges: TensorType, x: TensorType, *, side: str) -> TensorType:
    _common_dtype("real", edges, x)
    _require(len(shape_of(edges)) == 1, "the sorted array must be a vector")
    _require(side in ("left", "right"), "the side must be 'left' or 'right'")
    return TensorType(INDEX, x.shape)


@_rule("bincount")
def _bincount(x: TensorType, *, length: int) -> TensorType:
    """How often each number from 0 up to `length` is in a vector."""
    _check_sizes((length,), least=1)
    _require(x.dtype == INDEX and len(shape_of(x)) == 1, "it needs a vector of int64")
    return TensorType(INDEX, [length])


@_rule("matmul")
def _matmul(x: TensorType, y: TensorType) -> TensorType:
    left, right = shape_of(x), shape_of(y)
    _require(min(len(left), len(right)) > 1, "it needs matrices")
    _merged(left[-1:], right[-2:-1])
    stack = broadcast_shapes(left[:-2], right[:-2]) or ()
    return TensorType(_common_dtype("numeric", x, y), (*stack, left[-2], right[-1]))
