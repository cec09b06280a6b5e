"""Adds an op of a TensorFlow leaf for a group of clients at once, on a driver or a worker.

A *batched* operand has one more axis in front, with an entry for each client. The common ops have
rules here. The others go through `tf.vectorized_map`, which copies their operands, and takes far
longer to build.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class Call(NamedTuple):
    """An op with its operands. `add` takes operands, adds the op, and returns its outputs."""

    add: Callable[..., Sequence[tf.Tensor]]
    operands: Sequence[tf.Tensor]
    are_batched: Sequence[bool]

    @property
    def clients(self) -> tf.Tensor:
        """The number of clients, as a vector."""
        return tf.shape(self.operands[self.are_batched.index(True)])[:1]

    def aligned(self) -> list[tf.Tensor]:
        """The operands, with axes added to the batched ones so that they broadcast as they did."""
        pairs = list(zip(self.operands, self.are_batched, strict=True))
        rank = max(x.shape.rank - is_batched for x, is_batched in pairs)
        return [_with_rank(x, rank) if is_batched else x for x, is_batched in pairs]

    def repeated(self) -> list[tf.Tensor]:
        """The operands, with those that the clients share repeated for each of them."""
        return [
            x if is_batched else tf.broadcast_to(x, tf.concat([self.clients, tf.shape(x)], 0))
            for x, is_batched in zip(self.operands, self.are_batched, strict=True)
        ]


Rule = Callable[[Call], Sequence[tf.Tensor]]

# These give one result for the whole group.
COLLECTIVE = ("Assert", "Rank", "Shape", "ShapeN", "Size")
# `tf.vectorized_map` does these well. It runs the random ones for each client in turn.
_VECTORIZED = """
    ArgMax ArgMin BatchMatMulV2 Bitcast BroadcastTo ConcatV2 Cumsum Einsum EnsureShape Fill GatherV2
    IdentityN MatMul OneHot Pack Pad Select Slice Split SplitV Squeeze StatelessRandomGetKeyCounter
    StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformV2
    StridedSlice StridedSliceGrad Transpose Unpack
"""
_BROADCASTING = """
    Abs Add AddV2 BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Cos DivNoNan Elu Equal Erf Erfc Exp
    Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu
    LeftShift Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan
    Neg NotEqual OnesLike Pow PreventGradient RealDiv Reciprocal Relu Relu6 RightShift Round Rsqrt
    SelectV2 Selu Sigmoid Sign Sin Softplus Sqrt Square SquaredDifference StopGradient Sub Tanh
    Xlogy ZerosLike LogSoftmax Softmax
"""
_OF_ONE_SHAPE = """
    AddN EluGrad LeakyReluGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad
    SqrtGrad TanhGrad
"""


def can_batch(op: tf.Operation) -> bool:
    is_channels_first = op.type.startswith("BiasAdd") and op.get_attr("data_format") != b"NHWC"
    has_ranks = all(x.shape.rank is not None for x in (*op.inputs, *op.outputs))
    return op.type in _RULES and has_ranks and not is_channels_first


def add_for_group(op: str, call: Call) -> Sequence[tf.Tensor]:
    return _RULES[op](call)


def _with_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    while x.shape.rank <= rank:
        x = tf.expand_dims(x, 1)
    return x


def _vectorized(call: Call) -> Sequence[tf.Tensor]:
    pairs = list(zip(call.operands, call.are_batched, strict=True))

    def for_one(own: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        remaining = iter(own)
        return list(call.add(*(next(remaining) if is_batched else x for x, is_batched in pairs)))

    return tf.vectorized_map(for_one, [x for x, is_batched in pairs if is_batched], warn=False)


def _with_shared_setting(change: Callable[[Call, tf.Tensor], Any]) -> Rule:
    """For an op whose second operand is a shape or some axes, which `change` gives for a group."""

    def rule(call: Call) -> Sequence[tf.Tensor]:
        x, setting = call.operands
        return _vectorized(call) if call.are_batched[1] else call.add(x, change(call, setting))

    return rule


def _later_axes(call: Call, axes: tf.Tensor) -> tf.Tensor:
    known = tf.get_static_value(axes)
    if known is None:
        return axes + tf.cast(axes >= 0, axes.dtype)
    return tf.constant(known + (known >= 0), axes.dtype)


def _after(first: Any, sizes: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.cast(first, sizes.dtype), sizes], 0)


def _by_rows(call: Call) -> Sequence[tf.Tensor]:
    """For an op that treats each row by itself, and so can get the rows of all the clients."""
    stacks = call.repeated()
    leading = tf.shape(stacks[0])[:2]
    rows = (tf.reshape(x, _after([-1], _sizes_from(x, 2))) for x in stacks)
    return [tf.reshape(x, _after(leading, _sizes_from(x, 1))) for x in call.add(*rows)]


def _in_top_k(call: Call) -> Sequence[tf.Tensor]:
    *operands, k = call.operands
    if call.are_batched[-1]:
        return _vectorized(call)
    return _by_rows(Call(lambda *rows: call.add(*rows, k), operands, call.are_batched[:-1]))


def _segment_sum(call: Call) -> Sequence[tf.Tensor]:
    """The clients' segments are laid end to end. An id past a client's own must be past all."""
    rows, ids, count = call.operands
    if call.are_batched[-1]:
        return _vectorized(call)
    ids, count, clients = (tf.cast(x, tf.int64) for x in (ids, count, call.clients[0]))
    operands = [rows, tf.where(ids < count, ids, count * clients), count]
    return _vectorized(
        Call(lambda *own: [tf.math.unsorted_segment_sum(*own)], operands, call.are_batched)
    )


def _sizes_from(x: tf.Tensor, axis: int) -> tf.Tensor:
    known = x.shape[axis:]
    return tf.constant(list(known), tf.int32) if known.is_fully_defined() else tf.shape(x)[axis:]


def _shapes(call: Call) -> Sequence[tf.Tensor]:
    pairs = zip(call.add(*call.operands), call.are_batched, strict=True)
    return [shape[1:] if is_batched else shape for shape, is_batched in pairs]


def _size(call: Call) -> Sequence[tf.Tensor]:
    (size,) = call.add(*call.operands)
    return [size // tf.cast(call.clients[0], size.dtype)]


def _bias_gradient(call: Call) -> Sequence[tf.Tensor]:
    (x,) = call.operands
    return [tf.reduce_sum(x, list(range(1, x.shape.rank - 1)))]


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_VECTORIZED.split(), _vectorized),
    **dict.fromkeys(_BROADCASTING.split(), lambda call: call.add(*call.aligned())),
    **dict.fromkeys(_OF_ONE_SHAPE.split(), lambda call: call.add(*call.repeated())),
    **dict.fromkeys(
        ["All", "Any", "ExpandDims", "Max", "Mean", "Min", "Prod", "ReverseV2", "Sum"],
        _with_shared_setting(_later_axes),
    ),
    "Reshape": _with_shared_setting(lambda call, shape: _after(call.clients, shape)),
    "Tile": _with_shared_setting(lambda call, multiples: _after([1], multiples)),
    "BiasAdd": lambda call: [tf.add(*call.aligned())],
    "BiasAddGrad": _bias_gradient,
    "InTopKV2": _in_top_k,
    "UnsortedSegmentSum": _segment_sum,
    **dict.fromkeys(["LowerBound", "UpperBound"], _by_rows),
    "SoftmaxCrossEntropyWithLogits": _by_rows,
    "SparseSoftmaxCrossEntropyWithLogits": _by_rows,
    "Assert": lambda call: call.add(tf.reduce_all(call.operands[0]), *call.operands[1:]),
    "Rank": lambda call: [call.add(*call.operands)[0] - 1],
    "Shape": _shapes,
    "ShapeN": _shapes,
    "Size": _size,
}
