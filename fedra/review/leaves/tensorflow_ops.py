"""The rules for TensorFlow's ops. Each takes the node, and then the flows of its operands."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.formats.tensorflow.protos import NodeDef
from fedra.review import rules
from fedra.review.flows import (
    BLANK,
    MOST_AXES,
    ROWS,
    Flow,
    Shape,
    Size,
    Trait,
    count_of,
    either,
    mixed,
    sequence,
)
from fedra.review.trail import Trail

Rule = Callable[..., Flow | list[Flow]]

_ELEMENTWISE = """
Abs Acos Acosh AsString Asin Asinh Atan Atan2 Atanh BiasAdd Bitcast BitwiseAnd BitwiseOr Ceil
ComplexAbs Cos Cosh Digamma Div DivNoNan Elu EluGrad Erf Erfc Erfinv Exp Expm1 Floor Invert IsFinite
IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Lgamma Log Log1p LogSoftmax LogicalAnd LogicalNot
LogicalOr Mod MulNoNan Ndtri Neg NoOp Pow RealDiv Reciprocal ReciprocalGrad RegexFullMatch
Relu6Grad ReluGrad ReverseV2 RightShift Rint Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid SigmoidGrad
Sign Sin Sinh Softmax Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
SquaredDifference StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower
StringStrip StringToHashBucket StringToHashBucketFast StringToNumber StringUpper Substr Tan Tanh
TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
"""
_UNCHANGED = """
CacheDataset CacheDatasetV2 Cast CheckNumerics FinalizeDataset Identity ModelDataset OptionsDataset
PrefetchDataset PreventGradient Snapshot StopGradient
"""
_CONVOLUTIONS = "Conv Conv2D Conv3D DepthwiseConv2dNative"
_POOLING = "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2"
_PRODUCTS = "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul"
_DRAWS = """
RandomStandardNormal RandomUniform RandomUniformInt StatelessRandomNormal StatelessRandomNormalV2
StatelessRandomUniform StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2
StatelessRandomUniformV2 StatelessTruncatedNormalV2 TruncatedNormal
"""
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Minimum": min,
    "Maximum": max,
}
_PLAIN_LAYERS = {
    **{
        op: f"activation ({op.lower()})"
        for op in ["Elu", "Relu", "Relu6", "Selu", "Sigmoid", "Tanh"]
    },
    **dict.fromkeys(_POOLING.split(), "pooling"),
    "LeakyRelu": "activation (leaky_relu)",
    "FusedBatchNormV3": "batch normalization",
    # Keras writes out each kind of normalization, and this is the op that they all have.
    "Rsqrt": "normalization",
}
_LONGEST_EQUATION = 200

# The names of the second outputs of those ops here that have two.
SECOND_OUTPUTS = ("backprop", "indices", "r1", "tensor")
RULES: dict[str, Rule] = {}


def small_value(tensor: Any) -> np.ndarray | None:
    """The value of a constant that is a few numbers. A few bytes can stand for a huge one."""
    count = count_of(dim.size for dim in tensor.tensor_shape.dim)
    try:
        is_small = count is not None and 0 <= count <= MOST_AXES
        return tf.make_ndarray(tensor) if is_small and tensor.dtype != tf.string else None
    except rules.MISFITS:
        return None


def constant(tensor: Any) -> Flow:
    if (value := small_value(tensor)) is not None:
        return rules.constant(value)
    return Flow().shaped(dim.size for dim in tensor.tensor_shape.dim)


def note_layer(node: NodeDef, operands: Sequence[Flow], key: Hashable, trail: Trail) -> None:
    if node.op in _PRODUCTS.split():
        trail.note_weights("dense", operands[0], _factor(node, operands[1], "transpose_b", "adj_y"))
    elif node.op == "Einsum":
        trail.note_weights("dense", operands[0], operands[-1])
    elif node.op in _CONVOLUTIONS.split():
        trail.note_weights("convolution", operands[0], operands[1])
    elif node.op == "GatherV2" and operands[1].is_by_row and len(operands[0].shape or ()) == 2:
        trail.note_weights("embedding", operands[1], operands[0])
    elif "Softmax" in node.op:  # A loss has its own, on the same operand as the model's.
        trail.note_layer("softmax", node.input[0])
    elif node.op in _PLAIN_LAYERS:
        trail.note_layer(_PLAIN_LAYERS[node.op], key)


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def _plain(rule: Callable[..., Flow]) -> Rule:
    """A rule that needs none of a node's attributes."""
    return lambda _, *operands: rule(*operands)


def _entries(x: Flow) -> Any:
    if x.entries is None:
        raise ValueError("The values are not known.")
    return x.entries


def _axis(x: Flow) -> Any:
    (axis,) = _entries(x)
    return axis


def _as_shape(x: Flow) -> Shape | None:
    """The shape that a vector of sizes stands for."""
    length = count_of(x.shape)
    if x.entries is not None or length is None or length > MOST_AXES:
        return x.entries
    return (None,) * length


def _given(result: Flow, *settings: Flow) -> Flow:
    """A result that also depends on the operands that only gave its rule a size or an axis."""
    whole = mixed(result, *settings)
    return result._replace(sources=whole.sources, counted=whole.counted, traits=whole.traits)


def _factor(node: NodeDef, x: Flow, *flags: str) -> Flow:
    return rules.swapped(x) if any(f in node.attr and node.attr[f].b for f in flags) else x


def _filled(sizes: Flow, *others: Flow) -> Flow:
    return mixed(sizes, *others, shape=_as_shape(sizes))


def _item_of(items: Flow) -> Flow:
    """A list of tensors is taken for one tensor with a further first axis."""
    return items.shaped(rules.shape_of(items)[1:])


def _with_item(items: Flow, item: Flow) -> Flow:
    return either(items, item.shaped(None if item.shape is None else (None, *item.shape)))


_TABLE: dict[str, Rule] = {
    _ELEMENTWISE: _plain(rules.elementwise),
    _UNCHANGED: lambda _, x, *__: x,
    **{ops: _plain(functools.partial(rules.arithmetic, op)) for ops, op in _ARITHMETIC.items()},
    "AddN": lambda _, *xs: functools.reduce(functools.partial(rules.arithmetic, operator.add), xs),
    "IdentityN": lambda _, *operands: list(operands),
    "BitwiseXor": _plain(rules.hashed),
    "ClipByValue Relu Relu6": _plain(rules.clipped),
    "Equal NotEqual": _plain(functools.partial(rules.compared, is_equality=True)),
    "Greater GreaterEqual Less LessEqual": _plain(rules.compared),
    "SelectV2": _plain(rules.chosen),
    "Bucketize": lambda _, x: rules.elementwise(x),
    "LowerBound UpperBound": _plain(rules.bucketed),
    "Shape": _plain(rules.sizes_of),
    "ShapeN": lambda _, *operands: list(map(rules.sizes_of, operands)),
    "Rank": lambda _, x: Flow(shape=(), entries=(len(rules.shape_of(x)),)),
    "Size": lambda _, x: _product_of(rules.sizes_of(x)),
    "OnesLike ZerosLike": _plain(rules.like),
    f"Fill {_DRAWS}": _plain(_filled),
    "BroadcastTo": lambda _, x, sizes: rules.elementwise(x, _filled(sizes)),
    "ExpandDims": lambda _, x, axis: rules.expanded(x, _axis(axis)),
    "Transpose": lambda _, x, axes: rules.permuted(x, _entries(axes)),
    "Pack": lambda node, *parts: rules.stacked(parts, node.attr["axis"].i),
    "ConcatV2": lambda _, *parts: rules.joined(parts[:-1], _axis(parts[-1])),
    "MirrorPad Pad PadV2": _plain(rules.resized),
    "Cumprod Cumsum": lambda _, x, axis: rules.running(x, _axis(axis)),
    "OneHot": lambda node, index, count, *values: _given(
        rules.one_hot(index, count, node.attr["axis"].i if "axis" in node.attr else -1), *values
    ),
    "ArgMax ArgMin": lambda _, x, axis: rules.reduced(x, _entries(axis), is_extreme=True),
    "L2Loss": _plain(rules.reduced),
    "BiasAddGrad": lambda _, x: rules.reduced(x, range(len(rules.shape_of(x)) - 1)),
    f"{_CONVOLUTIONS} {_POOLING} ResizeBilinear ResizeNearestNeighbor": _plain(rules.row_by_row),
    "MaxPool3DGrad MaxPoolGrad": lambda _, x, *rest: mixed(x, *rest, shape=rules.shape_of(x)),
    "AvgPool3DGrad AvgPoolGrad Conv2DBackpropInput Conv3DBackpropInputV2": _plain(_filled),
    "DepthwiseConv2dNativeBackpropInput": _plain(_filled),
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": (
        lambda _, x, sizes, gradient: _filled(sizes, x, gradient)
    ),
    "EmptyTensorList TensorListReserve": lambda *_: BLANK,
    "TensorListStack": lambda _, items, __: items,
    "TensorListGetItem": lambda _, items, index, __: _given(_item_of(items), index),
    "TensorListPopBack": lambda _, items, __: [items, _item_of(items)],
    "TensorListPushBack": lambda _, items, item: _with_item(items, item),
    "TensorListSetItem": lambda _, items, index, item: _with_item(items, _given(item, index)),
    "TensorListElementShape TensorListLength": lambda _, items: mixed(rules.sizes_of(items)),
    "TakeDataset": lambda _, rows, count: sequence(
        (_given(x, count).having(Trait.PICKED) for x in rows.elements), rows
    ),
}
RULES.update({op: rule for ops, rule in _TABLE.items() for op in ops.split()})


def _product_of(sizes: Flow) -> Flow:
    entries = sizes.entries
    number = None if entries is None else ROWS if ROWS in entries else count_of(entries)
    is_bounded = not isinstance(number, int) or abs(number) < 2**62
    return mixed(sizes, shape=())._replace(entries=(number,) if is_bounded else None)


@_rule("All Any EuclideanNorm Max Mean Min Prod Sum")
def _reduce(node: NodeDef, x: Flow, axes: Flow) -> Flow:
    keeps = node.attr["keep_dims"].b
    result = rules.reduced(x, _entries(axes), keeps, is_extreme=node.op in ("Max", "Min"))
    if node.op == "Prod" and x.entries is not None and count_of(result.shape) == 1:
        return _product_of(x).shaped(result.shape)
    return result


@_rule(_PRODUCTS)
def _product(node: NodeDef, a: Flow, b: Flow) -> Flow:
    return rules.product(
        _factor(node, a, "transpose_a", "adj_x"), _factor(node, b, "transpose_b", "adj_y")
    )


@_rule("Einsum")
def _einsum(node: NodeDef, *operands: Flow) -> Flow:
    """It is a product with all the letters as axes, and then a sum over those that are left out."""
    given, wanted = node.attr["equation"].s[:_LONGEST_EQUATION].decode().split("->")
    terms = given.split(",")
    letters = list(dict.fromkeys(wanted + "".join(terms)))
    if "." in letters or len(letters) > MOST_AXES or any(len(set(t)) < len(t) for t in terms):
        return rules.unfollowed(*operands)
    spread = []
    for term, x in zip(terms, operands, strict=True):
        sizes = dict(zip(term, rules.shape_of(x), strict=True))
        spread.append(x.shaped(sizes.get(letter, 1) for letter in letters))
    result = rules.reduced(rules.elementwise(*spread), range(len(wanted), len(letters)))
    is_layer = any(Trait.DRIVER in x.traits and not x.is_by_row for x in operands)
    return result.having(Trait.MODEL, is_layer)


@_rule("Range")
def _range(_: NodeDef, *bounds: Flow) -> Flow:
    numbers: list[Any] = [bound.number for bound in bounds]
    if ROWS in numbers or None in numbers:
        return rules.positions(ROWS if ROWS in numbers else None, *bounds)
    values = range(*numbers)
    entries = tuple(values) if len(values) <= MOST_AXES else None
    return rules.positions(len(values), *bounds)._replace(entries=entries)


@_rule("Reshape")
def _reshape(_: NodeDef, x: Flow, sizes: Flow) -> Flow:
    target = _as_shape(sizes)
    if target is None:
        return rules.unfollowed(x, sizes)
    return _given(rules.reshaped(x, target), sizes)


@_rule("EnsureShape")
def _ensure_shape(node: NodeDef, x: Flow) -> Flow:
    if node.attr["shape"].shape.unknown_rank:
        return x
    pairs = zip(rules.shape_of(x), node.attr["shape"].shape.dim, strict=True)
    return rules.reshaped(x, [size if dim.size < 0 else dim.size for size, dim in pairs])


@_rule("Squeeze")
def _squeeze(node: NodeDef, x: Flow) -> Flow:
    ones = [axis for axis, size in enumerate(rules.shape_of(x)) if size == 1]
    return rules.squeezed(x, node.attr["squeeze_dims"].list.i[:MOST_AXES] or ones)


@_rule("Tile")
def _tile(_: NodeDef, x: Flow, counts: Flow) -> Flow:
    sizes = rules.arithmetic(operator.mul, rules.sizes_of(x), counts).entries
    return rules.resized(x, counts) if sizes is None else mixed(x, counts, shape=sizes)


@_rule("StridedSlice")
def _strided_slice(node: NodeDef, x: Flow, begin: Flow, end: Flow, strides: Flow) -> Flow:
    count = len(_as_shape(begin) or ())

    def is_set(mask: str, position: int) -> bool:
        return bool(node.attr[f"{mask}_mask"].i >> position & 1)

    axis = 0
    for at in range(count):
        start, stop, step = (rules.indexed(bounds, 0, at) for bounds in (begin, end, strides))
        if is_set("ellipsis", at):
            later = sum(not is_set("new_axis", each) for each in range(at + 1, count))
            axis = len(rules.shape_of(x)) - later
        elif is_set("new_axis", at):
            x, axis = rules.expanded(x, axis), axis + 1
        elif is_set("shrink_axis", at):
            x = rules.indexed(x, axis, start)
        else:
            bounds = None if is_set("begin", at) else start, None if is_set("end", at) else stop
            x, axis = rules.sliced(x, axis, *bounds, step), axis + 1
    return x if count else rules.unfollowed(x, begin, end, strides)


@_rule("StridedSliceGrad")
def _strided_slice_gradient(_: NodeDef, sizes: Flow, *rest: Flow) -> Flow:
    result = mixed(sizes, *rest, shape=_entries(sizes))
    return result.having(Trait.SLOTS, rest[-1].has_row_axis and not result.has_row_axis)


@_rule("Slice")
def _slice(_: NodeDef, x: Flow, begin: Flow, lengths: Flow) -> Flow:
    for axis in range(len(rules.shape_of(x))):
        start, length = rules.indexed(begin, 0, axis), rules.indexed(lengths, 0, axis)
        stop = None if length.number == -1 else rules.arithmetic(operator.add, start, length)
        x = rules.sliced(x, axis, start, stop)
    return x


@_rule("Unpack")
def _unpack(node: NodeDef, x: Flow) -> Flow | list[Flow]:
    axis = node.attr["axis"].i
    if x.entries is None:
        return rules.indexed(x, axis, 0)
    return [rules.indexed(x, axis, at) for at in range(len(x.entries))]


@_rule("Split SplitV")
def _split(node: NodeDef, *operands: Flow) -> Flow:
    x, axis = operands[::-1] if node.op == "Split" else operands[::2]
    return _given(rules.sliced(x, _axis(axis), Flow(shape=()), Flow(shape=())), *operands)


@_rule("GatherV2")
def _gather(node: NodeDef, x: Flow, index: Flow, axis: Flow) -> Flow:
    return rules.taken(x, index, _axis(axis), node.attr["batch_dims"].i)


@_rule("GatherNd")
def _gather_nd(_: NodeDef, x: Flow, index: Flow) -> Flow:
    *outer, depth = rules.shape_of(index)
    if not isinstance(depth, int):
        return rules.unfollowed(x, index)
    shape = rules.shape_of(x)
    flat = x.shaped([_cells(shape[:depth]), *shape[depth:]])
    return rules.taken(flat._replace(entries=None), index.shaped(outer), 0)


@_rule("TensorListFromTensor")
def _to_list(_: NodeDef, x: Flow, __: Flow) -> Flow:
    """A list of steps is followed, as in a recurrent layer. A list of the rows is not."""
    first, *rest = rules.shape_of(x)
    return rules.unfollowed(x) if first == ROWS else mixed(x, shape=[None, *rest])


@_rule("InvertPermutation")
def _invert(_: NodeDef, axes: Flow) -> Flow:
    order = _entries(axes)
    return axes._replace(entries=tuple(map(order.index, range(len(order)))))


@_rule("Where")
def _where(_: NodeDef, mask: Flow) -> Flow:
    kept = rules.filtered(mask, mask)
    result = kept.shaped([*rules.shape_of(kept), len(rules.shape_of(mask))])
    return result.having(Trait.POSITION, mask.has_row_axis)


@_rule("TopKV2")
def _top_k(_: NodeDef, x: Flow, count: Flow) -> list[Flow]:
    values = _given(rules.largest(x, count.number, -1), count)
    return [values, rules.ranked(values, -1)]


@_rule("Bincount DenseBincount")
def _bincount(_: NodeDef, index: Flow, count: Flow, weights: Flow) -> Flow:
    if len(rules.shape_of(index)) > 1 and ROWS in rules.shape_of(index)[:1]:
        return rules.unfollowed(index, count, weights)
    return rules.scattered(mixed(count, shape=[count.number]), index, weights, count.number)


@_rule("HistogramFixedWidth")
def _histogram(_: NodeDef, x: Flow, limits: Flow, count: Flow) -> Flow:
    target = mixed(count, shape=[count.number])
    return rules.scattered(target, rules.bucketed(limits, x), Flow(), count.number)


@_rule("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum")
def _segments(node: NodeDef, x: Flow, index: Flow, count: Flow) -> Flow:
    rest = () if x.shape is None else x.shape[len(rules.shape_of(index)) :]
    result = rules.scattered(mixed(count, shape=[count.number, *rest]), index, x, count.number)
    return result.having(Trait.EXTREME, node.op.endswith(("Max", "Min")) and index.is_by_row)


@_rule("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate")
def _scatter(_: NodeDef | None, target: Flow, index: Flow, updates: Flow) -> Flow:
    depth: Any = rules.shape_of(index)[-1]
    return rules.scattered(target, index, updates, _cells(rules.shape_of(target)[:depth]))


@_rule("ScatterNd")
def _scatter_into_zeros(
    node: NodeDef, index: Flow, updates: Flow, sizes: Flow
) -> Flow | list[Flow]:
    return _scatter(node, _filled(sizes), index, updates)


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(_: NodeDef, logits: Flow, labels: Flow) -> list[Flow]:
    gradient = mixed(logits, labels, shape=rules.shape_of(logits))
    return [rules.reduced(gradient, [-1]), gradient]


@_rule("BroadcastGradientArgs")
def _broadcast_axes(_: NodeDef, *sizes: Flow) -> list[Flow]:
    """For each of two shapes, the axes along which it was repeated to fit the other."""
    rank = max(len(_entries(each)) for each in sizes)
    results = []
    for each in sizes:
        padded = (1,) * (rank - len(_entries(each))) + _entries(each)
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        results.append(mixed(*sizes, shape=[len(axes)])._replace(entries=axes))
    return results


def _cells(sizes: Shape) -> Size:
    return ROWS if ROWS in sizes else count_of(sizes)
