"""Array code on nested tensors, taken together as one vector.

The driver calls these functions while it traces a leaf, so their ops run wherever that leaf does.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import scale
from fedra.errors import TypeCheckError
from fedra.types import StructType, containers, dtypes


def flatten(value: Any) -> list[Any]:
    """The tensors in any of the containers that Fedra knows, in the order of their fields."""
    fields = containers.fields_of(value)
    return [value] if fields is None else [x for _, field in fields for x in flatten(field)]


def pack_like(template: Any, tensors: Iterable[Any]) -> Any:
    """Undoes `flatten`: puts the tensors into containers like those of `template`."""
    remaining = iter(tensors)
    fields = containers.fields_of(template)
    if fields is None:
        return next(remaining)
    # Only the names and the container of this type are used, so its dtypes do not matter.
    struct = StructType(
        [(name, "bool") for name, _ in fields], container=containers.container_of(template)
    )
    return containers.build(struct, [pack_like(field, remaining) for _, field in fields])


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    return pack_like(value, map(function, flatten(value)))


def is_floating(x: Array) -> bool:
    return dtypes.is_floating(x.dtype)


def floats_in(value: Any, who: str) -> list[Array]:
    """Like `flatten`, but refuses tensors that are not floating, in an error that names `who`."""
    tensors = flatten(value)
    if wrong := [dtypes.name_of(x.dtype) for x in tensors if not is_floating(x)]:
        raise TypeCheckError(f"{who} works on floating values, but got {wrong[0]}. Cast it first.")
    return tensors


def widened(x: Array) -> Array:
    """Casts 16-bit floats to float32, to be scaled and added. Other tensors are unchanged."""
    return x.astype(xp.float32) if is_floating(x) and x.dtype.itemsize < 4 else x


def as_float64(x: Array) -> Array:
    return x.astype(xp.float64)


def norm(value: Any) -> Array:
    """The Euclidean norm, as float64, in which the squares of float32 cannot overflow."""
    squares = [xp.sum(xp.square(as_float64(x))) for x in floats_in(value, "Clipping")]
    return xp.sqrt(functools.reduce(operator.add, squares or [xp.zeros((), dtype=xp.float64)]))


def is_finite(value: Any) -> Array:
    """Whether the sum of each tensor is finite. A sum takes one pass and no memory."""
    answers = [xp.isfinite(xp.sum(widened(x))) for x in flatten(value) if is_floating(x)]
    return functools.reduce(operator.and_, answers or [xp.asarray(True)])


def weighted(value: Any, weight: Array) -> Any:
    """The value times the weight. Weight 0 gives zeros, even for NaN."""
    return map_tensors(lambda x: scale(widened(x), weight.astype(widened(x).dtype)), value)


def clip(value: Any, bound: Array) -> tuple[Any, Array]:
    """The value scaled down to a norm of at most `bound`, and whether it was longer."""
    length = norm(value)
    factor = bound / xp.maximum(length, bound)
    clipped = map_tensors(
        lambda x: (widened(x) * factor.astype(widened(x).dtype)).astype(x.dtype), value
    )
    return clipped, length > bound


def count_if(condition: Array) -> Array:
    return condition.astype(xp.int32)
