"""TensorFlow arithmetic on nested tensors, taken together as one vector.

The driver calls these functions while it traces a leaf, so their ops run wherever that leaf does.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import tf_computation
from fedra.types import StructType, containers


def leaf(function: Callable[..., Any]) -> Computation:
    """A `tf_computation` without AutoGraph, which would take longer than the trace itself."""
    return tf_computation(tf.autograph.experimental.do_not_convert(function))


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


def map_tensors(function: Callable[[tf.Tensor], tf.Tensor], value: Any) -> Any:
    return pack_like(value, map(function, flatten(value)))


def floats_in(value: Any, who: str) -> list[tf.Tensor]:
    """Like `flatten`, but refuses tensors that are not floating, in an error that names `who`."""
    tensors = flatten(value)
    if wrong := [tensor.dtype.name for tensor in tensors if not tensor.dtype.is_floating]:
        raise TypeCheckError(f"{who} works on floating values, but got {wrong[0]}. Cast it first.")
    return tensors


def widened(x: tf.Tensor) -> tf.Tensor:
    """Casts 16-bit floats to float32, to be scaled and added. Other tensors are unchanged."""
    return tf.cast(x, tf.float32) if x.dtype.is_floating and x.dtype.size < 4 else x


def norm(value: Any) -> tf.Tensor:
    """The Euclidean norm, as float64, in which the squares of float32 cannot overflow."""
    squares = [tf.nn.l2_loss(tf.cast(x, tf.float64)) for x in floats_in(value, "Clipping")]
    return tf.sqrt(2 * tf.add_n([tf.zeros([], tf.float64), *squares]))


def is_finite(value: Any) -> tf.Tensor:
    """Whether the sum of each tensor is finite. A sum takes one pass and no memory."""
    sums = [tf.reduce_sum(widened(x)) for x in flatten(value) if x.dtype.is_floating]
    # s - s is 0 for a finite sum and NaN for any other, so adding these up cannot overflow.
    return tf.math.is_finite(tf.add_n([0.0, *(tf.cast(s - s, tf.float32) for s in sums)]))


def weighted(value: Any, weight: tf.Tensor) -> Any:
    """The value times the weight. Weight 0 gives zeros, even for NaN."""

    def scale(x: tf.Tensor) -> tf.Tensor:
        x = widened(x)
        multiply = tf.math.multiply_no_nan if x.dtype.is_floating else tf.multiply
        return multiply(x, tf.cast(weight, x.dtype))

    return map_tensors(scale, value)


def clip(value: Any, bound: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """The value scaled down to a norm of at most `bound`, and whether it was longer."""
    length = norm(value)
    factor = bound / tf.maximum(length, bound)
    clipped = map_tensors(
        lambda x: tf.cast(widened(x) * tf.cast(factor, widened(x).dtype), x.dtype), value
    )
    return clipped, length > bound


def count_if(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, tf.int32)


def with_shape(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """Restores a static shape that TensorFlow has lost track of, and that a loop's state needs."""
    return tensor if tensor.shape == shape else tf.ensure_shape(tensor, shape)


def checked(x: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
    """Gives `x`, but fails with `message` when the graph runs, unless `condition` holds."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(x)
