"""`Array`, the placeholder on which the driver runs array code in order to record it."""

from __future__ import annotations

import contextvars
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from fedra.arrays import graph, promotion
from fedra.arrays.graph import Graph, Node
from fedra.errors import TypeCheckError
from fedra.types import TensorType, dtypes

# These are not in the standard, but NumPy, PyTorch and JAX all have them.
_METHODS = ("all", "any", "argmax", "argmin", "astype", "max", "mean", "min", "prod", "sum")

# While array code is being debugged, the function that computes an array.
contents_of = contextvars.ContextVar[Callable[["Array"], np.ndarray] | None](
    "contents", default=None
)


def _namespace() -> Any:
    """The namespace is built on this module, so it is looked up by name."""
    return importlib.import_module("fedra.arrays.namespace")


def _call(name: str, *operands: Any) -> Array:
    return getattr(_namespace(), name)(*operands)


def _unary(name: str) -> Callable[[Array], Array]:
    return lambda self: _call(name, self)


def _binary(name: str) -> tuple[Callable[[Array, Any], Array], Callable[[Array, Any], Array]]:
    """An operator's method and its reflection, like `__add__` and `__radd__`."""
    return (
        lambda own, other: _call(name, own, _beside(own, other)),
        lambda own, other: _call(name, _beside(own, other), own),
    )


def _beside(own: Array, other: Any) -> Any:
    """The other operand of an operator, unless it is one that libraries disagree about.

    TensorFlow casts a NumPy constant to the tensor's dtype, where NumPy would widen the array. With
    this error, undecorated code that does so goes to TensorFlow, and keeps its meaning.
    """
    is_numpy = isinstance(other, np.ndarray | np.generic)
    if is_numpy and promotion.common_dtype([own.dtype], [other]) != own.dtype:
        raise TypeCheckError(
            f"{own!r} cannot be combined with a NumPy value of {other.dtype}. "
            "Cast one of them, or use a Python number."
        )
    return other


class Array:
    """An array of the array API standard that has a type but no contents.

    A size that differs from call to call is None in its `shape`. It cannot be changed in place.
    """

    __array_ufunc__ = None  # Makes NumPy leave `ndarray + array` to this class.
    device = "any"

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def type_signature(self) -> TensorType:
        return self.node.type

    @property
    def dtype(self) -> np.dtype:
        return self.node.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.node.type.shape is None:
            raise TypeCheckError(
                f"The number of axes of {self!r} is not known. Declare it, or reshape it first."
            )
        return self.node.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        shape = self.node.type.static_shape
        return None if shape is None else math.prod(shape)

    @property
    def T(self) -> Array:  # noqa: N802 - the standard names it
        if self.ndim != 2:
            raise TypeCheckError(f".T needs a matrix, but got {self!r}. Use xp.permute_dims.")
        return self.mT

    mT = property(_unary("matrix_transpose"))  # noqa: N815 - the standard names it

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return _namespace()

    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"An array has no .{name}. See x.__array_namespace__().")
        return getattr(_namespace(), name).__get__(self)

    def __getitem__(self, key: Any) -> Array:
        return _namespace().indexing.indexed(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeCheckError("An array cannot be changed in place. Make a new one with xp.where.")

    def __len__(self) -> int:
        if not self.ndim or self.shape[0] is None:
            raise TypeCheckError(
                f"{self!r} has no fixed length. Use functions of whole arrays, such as xp.sum."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def _has_no_contents(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeCheckError(
            f"{self!r} has no contents while its function is traced. Use the functions of "
            "x.__array_namespace__() in place of NumPy's, and xp.where in place of `if`."
        )

    __array__ = __bool__ = __complex__ = __float__ = __index__ = __int__ = _has_no_contents

    def __repr__(self) -> str:
        if (compute := contents_of.get()) is not None:
            return f"<array {self.node.type}: {compute(self)}>"
        return f"<array {self.node.type}>"

    __hash__ = None  # type: ignore[assignment]
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("remainder")
    __pow__, __rpow__ = _binary("pow")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor")
    __lshift__, __rlshift__ = _binary("bitwise_left_shift")
    __rshift__, __rrshift__ = _binary("bitwise_right_shift")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")
    __eq__ = _binary("equal")[0]  # type: ignore[assignment]
    __ne__ = _binary("not_equal")[0]  # type: ignore[assignment]


def apply(primitive: str, /, *operands: Array, **options: Any) -> Array:
    return Array(graph.bind(primitive, *(x.node for x in operands), **options))


def trace(function: Callable[..., Sequence[Any]], types: Sequence[TensorType]) -> Graph:
    """The graph of a function that takes an array for each type, and gives a list of arrays."""
    inputs = list(map(graph.placeholder, types))
    return Graph(inputs, [to_array(x).node for x in function(*map(Array, inputs))])


def to_array(value: Any, dtype: np.dtype | None = None) -> Array:
    """An array for any operand, cast to `dtype` if that is given."""
    value = _captured(value)
    if not isinstance(value, Array):
        return apply("constant", value=promotion.to_numbers(value, dtype))
    if dtype is None or value.dtype == dtype:
        return value
    return apply("astype", value, dtype=dtypes.name_of(dtype))


def promoted(*operands: Any, widen: Callable[[np.dtype], np.dtype] = np.dtype) -> list[Array]:
    """Arrays of one dtype for some operands. `widen` may change the dtype that they promote to."""
    values = list(map(_captured, operands))
    of_arrays = [x.dtype for x in values if isinstance(x, Array)]
    dtype = promotion.common_dtype(of_arrays, [x for x in values if not isinstance(x, Array)])
    return [to_array(x, widen(dtype)) for x in values]


def axis_of(axis: Any, rank: int) -> int:
    """The number of an axis that may be counted from the end."""
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise TypeCheckError(f"There is no axis {axis!r} among {rank} axes.")
    return int(axis) % rank


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """The numbers of one axis or several, or of all for None."""
    if axes is None:
        return tuple(range(rank))
    return tuple(axis_of(axis, rank) for axis in (axes if isinstance(axes, tuple) else [axes]))


def _captured(value: Any) -> Any:
    """A value of the enclosing federated computation becomes an input of the leaf."""
    return value.__leaf_tensor__() if hasattr(type(value), "__leaf_tensor__") else value
