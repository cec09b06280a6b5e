"""Follows values through a PyTorch graph, and notes its layers. It does not import PyTorch.

A rule here takes an op's arguments as ATen does, with a flow in the place of each tensor or size.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedra.arrays.printing import constant_text
from fedra.formats.aten import graphs
from fedra.formats.aten.graphs import Captured, Graph, Node, Reference
from fedra.ir.leaf import Leaf
from fedra.review import rules
from fedra.review.flows import ROWS, Flow, Size, Trait, count_of, either, mixed
from fedra.review.trail import Trail

Rule = Callable[..., Flow | list[Flow]]

_ELEMENTWISE = """
abs acos acosh addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
bitwise_not bitwise_or bitwise_right_shift __lshift__ __rshift__ ceil cos cosh digamma div erf erfc
erfinv exp exp2 expm1 floor floor_divide fmod isinf isnan lerp lgamma log log10 log1p log2 logaddexp
logical_and logical_not logical_or logical_xor masked_fill nan_to_num neg pow reciprocal remainder
round rsqrt rsub sgn sign sin sinh special_ndtri sqrt tan trunc xlogy _to_copy view flip roll tril
triu elu elu_backward gelu gelu_backward hardsigmoid hardsigmoid_backward hardswish
hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward
sigmoid sigmoid_backward silu silu_backward softplus softplus_backward tanh tanh_backward threshold
threshold_backward _log_softmax _log_softmax_backward_data _prelu_kernel _prelu_kernel_backward
_safe_softmax _softmax _softmax_backward_data huber_loss_backward mse_loss_backward size.ceil
size.float size.floor size.trunc size.and size.eq size.le size.lt size.ne size.or size.pow
size.truediv
"""
_POOLING = """
_adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d avg_pool3d max_pool2d_with_indices
max_pool3d_with_indices
"""
_RESIZING = """
reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_bilinear2d
upsample_linear1d upsample_nearest1d upsample_nearest2d
"""
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add size.add": operator.add,
    "sub": operator.sub,
    "mul size.mul": operator.mul,
    "size.floordiv": operator.floordiv,
    "size.mod": operator.mod,
    "minimum size.min": min,
    "maximum size.max": max,
}
_PLAIN_LAYERS = {
    **{
        op: f"activation ({op})"
        for op in ["elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "tanh"]
    },
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax"], "softmax"),
    **dict.fromkeys(_POOLING.split(), "pooling"),
    "fedra.attention": "attention",
    "fedra.batch_norm": "batch normalization",
    "native_group_norm": "group normalization",
    "native_layer_norm": "layer normalization",
}
_CELLS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "plain", "rnn_relu": "plain"}
# These take nothing from the values of their operand.
_SHAPE_READERS = ("size.of", "ones_like", "zeros_like")

_RULES: dict[str, Rule] = {}


def read(leaf: Leaf) -> Captured:
    return graphs.runnable(leaf)


def follow(captured: Captured, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
    results = _follow(captured.graph, arguments, trail)
    if captured.for_one_row is None:
        return results
    # This graph has a fixed size of 1 for the rows, and the layers of the other.
    layers = dict(trail.layers)
    single = [x.shaped(x.shape and [1 if n == ROWS else n for n in x.shape]) for x in arguments]
    others = _follow(captured.for_one_row, single, trail)
    trail.layers = layers
    return [either(x, y.shaped(x.shape)) for x, y in zip(results, others, strict=True)]


def contents(captured: Captured) -> Iterator[str]:
    for graph in filter(None, [captured.graph, captured.for_one_row]):
        yield from (f"the constant {constant_text(value)}" for value in graph.constants)
        for node in graph.nodes:
            arguments = (*node.arguments, *node.keywords.values())
            settings = [repr(x) for x in arguments if not any(graphs.references_in(x))]
            yield f"the operation {node.op}({', '.join(settings)})"


def _follow(graph: Graph, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
    trail.spend(len(graph.constants))
    values = list(arguments)
    for value in graph.constants:
        values.append(rules.constant(value)._replace(weight=("constant", len(values))))
    for node in graph.nodes:
        trail.spend(node.outputs + len(node.arguments))
        operands = [values[reference.number] for reference in node.references]
        results = trail.apply(node.op, operands, functools.partial(_apply, node, values, trail))
        values += [results[min(at, len(results) - 1)] for at in range(node.outputs)]
    return [values[result.number] for result in graph.results]


def _apply(node: Node, values: Sequence[Flow], trail: Trail) -> Flow | list[Flow]:
    op = node.op if node.op.startswith(("fedra.", "size.")) else node.op.partition(".")[0]
    arguments = _resolved(node.arguments, values)
    keywords = {name: _resolved(x, values) for name, x in node.keywords.items()}
    if op in ("fedra.check", "fedra.require"):
        trail.check(arguments[0])
        return Flow()
    _note_layer(op, arguments, len(values), trail)
    found = _RULES[op](*arguments, **keywords)
    # A rule may pass over an argument, such as a computed size, that its result depends on.
    sizes = [x for x in _flows_in((arguments, tuple(keywords.values()))) if x.shape == ()]
    if not sizes or op in _SHAPE_READERS:
        return found
    told = mixed(*sizes)
    return [
        x._replace(sources=x.sources | told.sources, counted=x.counted | told.counted)
        for x in (found if isinstance(found, list) else [found])
    ]


def _note_layer(op: str, arguments: Sequence[Any], number: int, trail: Trail) -> None:
    match op, arguments:
        case ("mm", (x, weights)) | ("addmm", (_, x, weights)):
            trail.note_weights("dense", x, weights)
        case ("mv", (x, weights)) | ("addmv", (_, x, weights)):
            trail.note_weights("dense", x, rules.expanded(weights, -1))
        case "convolution", (x, weights, *_):
            trail.note_weights("convolution", x, weights)
        case "embedding", (weights, x, *_):
            trail.note_weights("embedding", x, weights)
        case "fedra.recurrent_layer", (kind, (x, *rest), *_):
            for weights in (each for each in rest if len(each.shape or ()) == 2):
                trail.note_weights(f"recurrent ({_CELLS[kind]})", x, weights)
        case _ if op in _PLAIN_LAYERS:
            trail.note_layer(_PLAIN_LAYERS[op], ("op", number))


def _resolved(argument: Any, values: Sequence[Flow]) -> Any:
    if isinstance(argument, tuple):
        return tuple(_resolved(part, values) for part in argument)
    return values[argument.number] if isinstance(argument, Reference) else argument


def _flows_in(argument: Any) -> list[Flow]:
    if isinstance(argument, Flow):
        return [argument]
    return [x for part in argument for x in _flows_in(part)] if isinstance(argument, tuple) else []


def _flow(argument: Any) -> Flow:
    if isinstance(argument, Flow):
        return argument
    return Flow(shape=(), entries=(argument,) if type(argument) is int else None)


def _sizes(sizes: Sequence[Any]) -> list[Size]:
    return [_flow(size).number for size in sizes]


def _axes(dim: Any) -> Sequence[int] | None:
    return [dim] if isinstance(dim, int) else dim or None


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def _on_tensors(rule: Callable[..., Flow]) -> Rule:
    """A rule for which only the tensors among an op's arguments matter."""
    return lambda *arguments, **keywords: rule(*_flows_in((*arguments, *keywords.values())))


def _on_two(rule: Callable[[Flow, Flow], Flow]) -> Rule:
    return lambda a, b, *_, **__: rule(_flow(a), _flow(b))


def _times_vector(a: Flow, b: Flow) -> Flow:
    return rules.squeezed(rules.product(a, rules.expanded(b, -1)), [-1])


_TABLE: dict[str, Rule] = {
    _ELEMENTWISE: _on_tensors(rules.elementwise),
    **{ops: _on_two(functools.partial(rules.arithmetic, op)) for ops, op in _ARITHMETIC.items()},
    "bitwise_xor": _on_tensors(rules.hashed),
    "clamp clamp_max clamp_min relu": _on_tensors(rules.clipped),
    "eq ne": _on_two(functools.partial(rules.compared, is_equality=True)),
    "ge gt le lt": _on_two(rules.compared),
    "where": _on_tensors(rules.chosen),
    "size.of": rules.size_of,
    "ones_like zeros_like full_like": lambda x, *rest, **_: rules.like(x, *_flows_in(rest)),
    "ones zeros full": lambda size, *rest, **_: mixed(*_flows_in(rest), shape=_sizes(size)),
    "scalar_tensor": lambda x, **_: _flow(x),
    "fedra.fresh_key": lambda: Flow(shape=()),
    "reshape": lambda x, shape: rules.reshaped(x, _sizes(shape)),
    "unsqueeze": rules.expanded,
    "permute": rules.permuted,
    "transpose": rules.swapped,
    "t": lambda x: rules.swapped(x, 0, -1),
    "cat": lambda parts, dim=0: rules.joined(parts, dim),
    "stack": lambda parts, dim=0: rules.stacked(parts, dim),
    "constant_pad_nd": _on_tensors(rules.resized),
    "select": rules.indexed,
    "index_select": lambda x, dim, index: rules.taken(x, index, dim),
    "embedding": lambda table, index, *_: rules.taken(table, index, 0),
    "cumsum cumprod": lambda x, dim, **_: rules.running(x, dim),
    "topk": lambda x, k, dim=-1, *_: rules.largest(x, _flow(k).number, dim),
    "searchsorted": lambda edges, x, **_: rules.bucketed(edges, x),
    "mm bmm": rules.product,
    "addmm baddbmm": lambda bias, a, b, **_: rules.elementwise(bias, rules.product(a, b)),
    "mv": _times_vector,
    "addmv": lambda bias, a, b, **_: rules.elementwise(bias, _times_vector(a, b)),
    "dot": lambda a, b: rules.squeezed(_times_vector(rules.expanded(a, 0), b), [0]),
    f"convolution {_POOLING} {_RESIZING}": _on_tensors(rules.row_by_row),
    "select_backward slice_backward": lambda x, shape, *_: mixed(x, shape=_sizes(shape)).having(
        Trait.SLOTS, x.has_row_axis and ROWS not in _sizes(shape)
    ),
}
_RULES.update({op: rule for ops, rule in _TABLE.items() for op in ops.split()})


@_rule("arange")
def _arange(*bounds: Any, **_: Any) -> Flow:
    sizes = _sizes(bounds)
    return rules.positions(ROWS if ROWS in sizes else sizes[0] if len(sizes) == 1 else None)


@_rule("eye")
def _eye(*sizes: Any, **_: Any) -> Flow:
    shape = (_sizes(sizes) * 2)[:2]
    return Flow().shaped(shape).having(Trait.SLOTS, shape.count(ROWS) == 1)


@_rule("expand")
def _expand(x: Flow, shape: Sequence[Any], **_: Any) -> Flow:
    target = Flow().shaped(1 if size == -1 else size for size in _sizes(shape))
    return rules.elementwise(x, target)


@_rule("repeat")
def _repeat(x: Flow, counts: Sequence[Any]) -> Flow:
    target = Flow().shaped(size if size in (1, ROWS) else None for size in _sizes(counts))
    return rules.elementwise(rules.resized(x), target)


@_rule("squeeze")
def _squeeze(x: Flow, dim: Any) -> Flow:
    return rules.squeezed(x, [at for at in _axes(dim) or () if rules.shape_of(x)[at] in (1, None)])


@_rule("slice")
def _slice(x: Flow, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Flow:
    return rules.sliced(x, dim, start, end, step)


@_rule("all any logsumexp mean prod sum")
def _sum(x: Flow, dim: Any = None, keepdim: bool = False, **_: Any) -> Flow:
    return rules.reduced(x, _axes(dim), keepdim)


@_rule("std var var_mean")
def _spread(x: Flow, dim: Any = None, *, keepdim: bool = False, **_: Any) -> Flow:
    return rules.reduced(x, _axes(dim), keepdim)


@_rule("amax amin argmax argmin max median min")
def _extreme(x: Flow, dim: Any = None, keepdim: bool = False) -> Flow:
    return rules.reduced(x, _axes(dim), keepdim, is_extreme=True)


@_rule("linalg_vector_norm")
def _norm(x: Flow, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Flow:
    return rules.reduced(x, _axes(dim), keepdim, is_extreme=abs(order) > 2)


@_rule("sort")
def _sort(x: Flow, dim: int = -1, *_: Any, **__: Any) -> list[Flow]:
    return [rules.elementwise(x), rules.ranked(x, dim)]


@_rule("gather")
def _gather(x: Flow, dim: int, index: Flow, **_: Any) -> Flow:
    return rules.taken(x, index, dim).shaped(index.shape)


@_rule("index")
def _index(x: Flow, indices: Sequence[Flow | None]) -> Flow:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    index = rules.elementwise(*_flows_in(indices))
    rest = [size for axis, size in enumerate(rules.shape_of(x)) if axis not in axes[1:]]
    if x.has_row_axis and ROWS not in rest:
        return rules.unfollowed(x, index)
    return rules.taken(x.shaped(rest), index, axes[0])


@_rule("index_add scatter scatter_add scatter_reduce")
def _scatter(x: Flow, dim: int, index: Flow, updates: Any, how: str = "", **_: Any) -> Flow:
    result = rules.scattered(x, index, _flow(updates), rules.shape_of(x)[dim])
    return result.having(Trait.EXTREME, how in ("amax", "amin") and _flow(updates).holds_rows)


@_rule("index_put")
def _index_put(x: Flow, indices: Sequence[Flow | None], updates: Flow, *_: Any) -> Flow:
    index = rules.elementwise(*_flows_in(indices))
    sizes = [n for n, each in zip(rules.shape_of(x), indices, strict=False) if each is not None]
    return rules.scattered(x, index, updates, ROWS if ROWS in sizes else count_of(sizes))


@_rule("select_scatter slice_scatter")
def _paste(x: Flow, part: Flow, *_: Any) -> Flow:
    return mixed(x, part, shape=x.shape).having(
        Trait.SLOTS, part.has_row_axis and not x.has_row_axis
    )


@_rule("embedding_dense_backward")
def _embedding_gradient(gradient: Flow, index: Flow, count: int, *_: Any) -> Flow:
    return rules.scattered(Flow(shape=(count, None)), index, gradient, count)


@_rule("huber_loss mse_loss")
def _loss(x: Flow, y: Flow, reduction: int = 1, *_: Any) -> Flow:
    losses = rules.elementwise(x, y)
    return rules.reduced(losses) if reduction else losses


@_rule("nll_loss_forward nll_loss2d_forward")
def _log_loss(x: Flow, y: Flow, weights: Flow | None, reduction: int, *_: Any) -> list[Flow]:
    losses = mixed(*_flows_in((x, y, weights)), shape=y.shape)
    total = rules.reduced(losses)
    return [total if reduction else losses, total]


@_rule("nll_loss_backward nll_loss2d_backward")
@_rule(" ".join(f"{op}_backward" for op in _POOLING.split()))
def _gradient_of_input(gradient: Flow, x: Flow, *rest: Any) -> Flow:
    return mixed(gradient, x, *_flows_in(rest), shape=rules.shape_of(x))


@_rule("fedra.batch_norm native_group_norm native_layer_norm")
def _normalization(x: Flow, *rest: Any) -> list[Flow]:
    result = rules.row_by_row(x.shaped([None]), *_flows_in(rest))
    return [result.shaped(x.shape), result.shaped([None])]


@_rule("native_batch_norm_backward native_group_norm_backward native_layer_norm_backward")
@_rule("convolution_backward")
def _gradients(gradient: Flow, x: Flow, *rest: Any) -> list[Flow]:
    """The gradient of the input, and then those of the weights, which are sums over the rows."""
    result = mixed(gradient, x, *_flows_in(rest))
    return [result.shaped(rules.shape_of(x)), result]


@_rule("fedra.attention")
def _attention(inputs: Sequence[Flow], mask: Flow | None, *_: Any) -> list[Flow]:
    result = rules.row_by_row(*_flows_in((inputs, mask)))
    return [result, _pullback(result, inputs)]


@_rule("fedra.recurrent_layer")
def _recurrent_layer(kind: str, inputs: Sequence[Flow], *_: Any) -> list[Flow]:
    """The rows are on the second axis, after the steps."""
    result = rules.swapped(rules.row_by_row(rules.swapped(inputs[0], 0, 1), *inputs[1:]), 0, 1)
    return [*[result] * (3 if kind == "lstm" else 2), _pullback(result, inputs)]


def _pullback(result: Flow, inputs: Sequence[Flow]) -> Flow:
    """It keeps the inputs as its elements, since their gradients have their shapes."""
    return mixed(result)._replace(elements=tuple(inputs))


@_rule("fedra.pull_back")
def _pull_back(pullback: Flow, gradients: Sequence[Flow]) -> list[Flow]:
    result = mixed(pullback, *gradients)
    return [result.shaped(x.shape) for x in pullback.elements or ()]
