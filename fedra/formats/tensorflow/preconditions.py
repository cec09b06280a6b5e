"""What TensorFlow's CPU kernels require of their inputs, for the driver and for workers.

TensorFlow raises an error for a bad input, but other engines clamp a bad index, drop it, or return
-1 for a division by zero. So each requirement is written here as TensorFlow code, which those
engines can compile beside the op. Requirements on shapes are left out where a compiler checks them
anyway.
"""

from collections.abc import Callable, Hashable
from typing import Any

import attrs
import tensorflow as tf

from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.protos import NodeDef


@attrs.frozen
class Precondition:
    """A requirement that one kind of op has of its inputs.

    Attributes:
        problem: A description of the bad input, which completes the message "The op got ...".
        holds: Takes the op's inputs and `attributes`, and returns booleans that must all be true.
        attributes: The names of the op's attributes that `holds` takes as keywords.
        applies: Tells from all the op's attributes whether there is anything to check.
    """

    problem: str
    holds: Callable[..., tf.Tensor]
    attributes: tuple[str, ...] = ()
    applies: Callable[[dict[str, Any]], Any] = lambda _: True

    def settings_of(self, node: NodeDef) -> dict[str, Hashable]:
        values = attributes_of(node)
        return {name: values[name] for name in self.attributes}


def precondition_of(node: NodeDef) -> Precondition | None:
    precondition = PRECONDITIONS.get(node.op)
    return precondition if precondition and precondition.applies(attributes_of(node)) else None


def _int64(integers: Any) -> tf.Tensor:
    return tf.cast(integers, tf.int64)


def _within(indices: tf.Tensor, limit: Any) -> tf.Tensor:
    return (_int64(indices) >= 0) & (_int64(indices) < _int64(limit))


def _size_along(tensor: tf.Tensor, axis: Any) -> tf.Tensor:
    return tf.gather(tf.shape(tensor), tf.cast(axis, tf.int32) % tf.rank(tensor))


def _can_gather(params: tf.Tensor, indices: tf.Tensor, axis: Any = 0) -> tf.Tensor:
    return _within(indices, _size_along(params, axis))


def _can_gather_nd(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return _within(indices, shape[: _size_along(indices, -1)])


def _can_scatter(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Unlike a gather, a scatter reads a vector as a list of indices into the first axis."""
    depth = tf.where(tf.rank(indices) > 1, _size_along(indices, -1), 1)
    return _within(indices, shape[:depth])


def _sorted_segments(_: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    return _int64(ids) >= tf.pad(_int64(ids), [[1, 0]])[:-1]


def _can_slice(tensor: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    end = _int64(begin) + tf.maximum(_int64(size), 0)  # A size of -1 takes the rest.
    return (_int64(begin) >= 0) & (end <= _int64(tf.shape(tensor)))


def _can_subscript(
    shape: tf.Tensor,
    begin: tf.Tensor,
    shrink_axis_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
) -> tf.Tensor:
    """In `x[a:b, i]` the range is cut to fit, but the single index must exist."""
    holds = tf.constant(True)
    single_indices = shrink_axis_mask & ~new_axis_mask & ~ellipsis_mask
    for entry in range(shrink_axis_mask.bit_length()):
        if not single_indices & (1 << entry):
            continue
        earlier = (1 << entry) - 1
        if ellipsis_mask & earlier:
            axis = tf.size(shape) - tf.size(begin) + entry + (new_axis_mask >> entry).bit_count()
        else:
            axis = entry - (new_axis_mask & earlier).bit_count()
        index, size = _int64(begin[entry]), _int64(tf.gather(shape, axis))
        holds &= (-size <= index) & (index < size)
    return holds


def _in_list(handle: tf.Tensor, indices: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return _within(indices, tf.raw_ops.TensorListLength(input_handle=handle))


def _is_permutation(positions: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.sort(_int64(positions)), _int64(tf.range(tf.size(positions))))


def _can_densify(
    indices: tf.Tensor, shape: tf.Tensor, *_: tf.Tensor, validate_indices: bool
) -> tf.Tensor:
    rows, sizes = tf.reshape(_int64(indices), [-1, tf.size(shape)]), _int64(shape)
    holds = tf.reduce_all(_within(rows, sizes))
    if not validate_indices:
        return holds
    # Each stride is the product of the sizes that follow.
    axes = tf.range(tf.size(shape))
    strides = tf.reduce_prod(tf.where(axes[:, None] < axes, sizes, 1), 1)
    places = tf.reduce_sum(rows * strides, 1)
    return holds & tf.reduce_all(places > tf.pad(places + 1, [[1, 0]])[:-1] - 1)


def _has_diagonals(matrices: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> tf.Tensor:
    rows, columns = (_int64(_size_along(matrices, axis)) for axis in (-2, -1))
    return (_int64(lower) <= rows) & (_int64(upper) <= columns)


def _is_invertible(matrices: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    """As in TensorFlow, Gaussian elimination with partial pivoting must meet no pivot of zero."""
    size = _size_along(matrices, -1)

    def eliminate(column: tf.Tensor, holds: tf.Tensor, rest: tf.Tensor) -> list[tf.Tensor]:
        entries = tf.gather(rest, column, axis=2)
        best = tf.argmax(tf.abs(entries), 1)
        pivots, rows = (tf.gather(each, best, batch_dims=1) for each in (entries, rest))
        reduced = rest - (entries / pivots[:, None])[:, :, None] * rows[:, None, :]
        is_spent = tf.one_hot(best, size, True, False)[:, :, None]
        holds &= tf.reduce_all(tf.abs(pivots) > 0)
        return [column + 1, holds, tf.where(is_spent, tf.zeros_like(rest), reduced)]

    start = [0, True, tf.reshape(matrices, [-1, size, size])]
    shapes = [tf.TensorShape(None)] * len(start)
    return tf.while_loop(lambda column, *_: column < size, eliminate, start, shapes)[1]


def _has_integers(attributes: dict[str, Any]) -> bool:
    return bool(attributes["T"].startswith(("int", "uint")))


def _checks_indices(attributes: dict[str, Any]) -> bool:
    return bool(attributes.get("bad_indices_policy") != "IGNORE")


def _has_single_index(attributes: dict[str, Any]) -> bool:
    return bool(attributes["shrink_axis_mask"])


_INDEX = "an index that is out of range"
_MASKS = ("shrink_axis_mask", "ellipsis_mask", "new_axis_mask")

_BY_OPS = {
    "Gather GatherV2": Precondition(_INDEX, _can_gather),
    "GatherNd": Precondition(
        _INDEX,
        lambda params, indices: _can_gather_nd(indices, tf.shape(params)),
        applies=_checks_indices,
    ),
    "ScatterNd": Precondition(
        _INDEX, lambda indices, _, shape: _can_scatter(indices, shape), applies=_checks_indices
    ),
    "TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate": (
        Precondition(
            _INDEX,
            lambda tensor, indices, _: _can_scatter(indices, tf.shape(tensor)),
            applies=_checks_indices,
        )
    ),
    "Slice": Precondition("a range that does not fit", _can_slice),
    "StridedSlice TensorStridedSliceUpdate": Precondition(
        _INDEX,
        lambda tensor, begin, *_, **masks: _can_subscript(tf.shape(tensor), begin, **masks),
        _MASKS,
        _has_single_index,
    ),
    "StridedSliceGrad": Precondition(
        _INDEX,
        lambda shape, begin, *_, **masks: _can_subscript(shape, begin, **masks),
        _MASKS,
        _has_single_index,
    ),
    "TensorListGather TensorListGetItem TensorListSetItem": Precondition(_INDEX, _in_list),
    "UnravelIndex": Precondition(
        _INDEX, lambda indices, sizes: _within(indices, tf.reduce_prod(sizes))
    ),
    "SparseToDense": Precondition(
        "indices that are out of range, out of order or repeated",
        _can_densify,
        ("validate_indices",),
    ),
    # A negative id is allowed, since these ops skip the rows that have one.
    "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum": Precondition(
        "a segment id that is out of range", lambda _, ids, count: _int64(ids) < _int64(count)
    ),
    "SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum": Precondition(
        "segment ids that are negative or out of order", _sorted_segments
    ),
    "DynamicPartition": Precondition(
        "a partition that is out of range",
        lambda _, partitions, num_partitions: _within(partitions, num_partitions),
        ("num_partitions",),
    ),
    "SparseSoftmaxCrossEntropyWithLogits": Precondition(
        "a label that is out of range", lambda logits, labels: _can_gather(logits, labels, -1)
    ),
    "Bincount DenseBincount": Precondition("a negative value", lambda values, *_: values >= 0),
    "InvertPermutation": Precondition("numbers that are no permutation", _is_permutation),
    "ReverseSequence": Precondition(
        "a length that is out of range",
        lambda tensor, lengths, seq_dim: _within(lengths, _size_along(tensor, seq_dim) + 1),
        ("seq_dim",),
    ),
    "TopKV2": Precondition(
        "fewer values than it is to pick",
        lambda values, count: _within(count, _size_along(values, -1) + 1),
    ),
    "MatrixBandPart": Precondition("more diagonals than the matrix has", _has_diagonals),
    "MatrixInverse MatrixSolve": Precondition("a matrix that has no inverse", _is_invertible),
    "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod": Precondition(
        "an integer divisor of zero",
        lambda _, divisor: tf.not_equal(_int64(divisor), 0),
        applies=_has_integers,
    ),
    "Pow": Precondition(
        "a negative integer exponent",
        lambda _, exponent: _int64(exponent) >= 0,
        applies=_has_integers,
    ),
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4": Precondition(
        "a range that ends before it starts",
        lambda _, low, high, *__: low <= high,
        applies=lambda attributes: attributes["range_given"],
    ),
    "StatelessRandomUniformInt StatelessRandomUniformIntV2": Precondition(
        "an empty range", lambda *inputs: inputs[-2] < inputs[-1]
    ),
}

PRECONDITIONS = {op: precondition for ops, precondition in _BY_OPS.items() for op in ops.split()}
