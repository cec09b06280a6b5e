"""Valid calls of every allowed op. Most come from captured forward and backward passes."""

import attrs
import numpy as np
import torch
from torch.nn import functional as F  # noqa: N812

import fedra as fd
from fedra.formats.aten import graphs
from fedra.formats.aten.graphs import Reference
from fedra.types import torch_tensors
from tests.formats.aten_fuzzing.cases import Call, Made, call
from tests.formats.aten_fuzzing.trials import play

_SHAPE = (2, 4, 6, 6)
_CALLS_PER_OP = 6


def _activations(x):
    names = "mish hardswish elu hardtanh leaky_relu hardsigmoid softshrink gelu silu softplus relu"
    yield from (getattr(F, name)(x) for name in names.split())
    yield from (x.sigmoid(), x.tanh(), x.softmax(1), x.log_softmax(3), F.prelu(x, x[0, :, 0, 0]))
    yield from (F.huber_loss(x, x.detach() * 3), F.mse_loss(x, x.detach() * 3))


def _images(x):
    line, vector = x[:, 0], x[0, :, 0, 0]
    yield from (F.interpolate(x, scale_factor=2.0), F.interpolate(line, scale_factor=2.0))
    yield from (F.interpolate(x, 5, mode="bilinear"), F.interpolate(line, 9, mode="linear"))
    for mode in ("reflect", "replicate", "constant"):
        yield from (F.pad(x, (1, 2, 1, 2), mode), F.pad(line, (2, 1), mode))
    yield from (F.max_pool2d(x, 3, 2, 1), F.max_pool3d(x, 2), F.adaptive_max_pool2d(x, 2))
    yield from (F.avg_pool2d(x, 3, 2, 1), F.avg_pool3d(x, 2), F.adaptive_avg_pool2d(x, 4))
    yield from (
        F.conv2d(x, x[:, :, :3, :3], vector[:2], 2, 1),
        F.conv1d(line, x[0, :, :3], groups=2),
    )
    yield from (
        F.conv_transpose2d(x, x[0, :, None, :2, :2], None, 2),
        F.conv3d(x[:, None], x[:, None]),
    )
    yield from (F.group_norm(x, 2, vector, vector), F.layer_norm(x, [6], x[0, 0, 0], x[0, 0, 1]))
    for is_training in (True, False):
        yield F.batch_norm(x, torch.zeros(4), torch.ones(4), vector, vector, is_training)


def _indices(x):
    labels, matrix = x.argmax(1), x[0, 0]
    rows = labels[0, 0]
    for how in ("mean", "none"):
        yield F.cross_entropy(x, labels, torch.ones(4), reduction=how)
        yield F.cross_entropy(matrix, rows, reduction=how)
    yield from (F.embedding(labels, matrix, 0), x.gather(1, labels[:, None]), x[:, rows, rows])
    yield from (matrix.index_select(0, rows), x.topk(2).values, x.sort(1).values)
    yield from (x.max(1).values, x.min(1).values, x.median(1).values, x.unfold(2, 3, 2))
    yield from (x.diagonal(1, 2, 3), x.roll(1, 2).flip(3).tril().triu(-1), x.repeat(1, 2, 1, 1))


def _layers(x):
    attend, steps, matrix = F.scaled_dot_product_attention, x[0], x[0, 0]
    yield from (attend(x, x, x, is_causal=True), attend(x, x * 2, x, matrix.detach()))
    for function, gates in [(torch.lstm, 4), (torch.gru, 3), (torch.rnn_tanh, 1)]:
        weight, state = matrix.repeat(gates, 1), x[:1, 0]
        weights = [weight, weight * 2, weight[:, 0], weight[:, 1]]
        states = (state, state) if gates == 4 else state
        yield function(steps, states, weights, True, 1, 0.0, True, False, False)[0]
    yield from (F.linear(matrix, matrix, matrix[0]), steps @ steps, torch.cat([x, x], 1))


def _whole(x):
    """A graph of most kinds of node, with a constant and an unknown size."""
    scores = F.dropout(x.flatten(1)[:, :3] * torch.tensor([1.0, 2.0, 3.0]))
    yield F.cross_entropy(scores, x.flatten(1).argmax(1) % 3) / x.shape[0]


def _captured(parts, type_):
    def passes(x):
        x = x.detach().requires_grad_()
        loss = sum(y.sum() for y in parts(x))
        return loss.detach(), torch.autograd.grad(loss, x)[0]

    return fd.torch_computation(passes, type_).definition


def _written_calls():
    """Calls whose operands are too plain to be worth the time that capturing takes."""
    random = np.random.default_rng(0)
    x, y = random.random((2, 3, 4), np.float32) + 0.5
    square, cube, vector = x[:, :3].copy(), np.stack([x[:, :3]] * 2), y[0, :3].copy()
    whole, index = random.integers(1, 9, (3, 4)), random.integers(3, size=(3, 4))
    float64 = {"dtype": np.dtype("float64")}
    calls = {
        """abs acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2
        expm1 floor isinf isnan lgamma log log10 log1p log2 logical_not nan_to_num neg
        reciprocal round rsqrt sgn sign sin sinh special_ndtri sqrt tan trunc all any argmax
        argmin max min mean prod sum t diag_embed ones_like zeros_like linalg_vector_norm
        std.correction var.correction
        """: (x,),
        """add.Tensor sub.Tensor rsub.Tensor mul.Tensor div.Tensor atan2 clamp.Tensor
        clamp_max.Tensor clamp_min.Tensor eq.Tensor ge.Tensor gt.Tensor le.Tensor lt.Tensor
        ne.Tensor logaddexp logical_and logical_or logical_xor maximum minimum pow.Tensor_Tensor
        xlogy.Tensor
        """: (x, y),
        """add.Scalar sub.Scalar rsub.Scalar mul.Scalar div.Scalar clamp clamp_max clamp_min
        eq.Scalar ge.Scalar gt.Scalar le.Scalar lt.Scalar ne.Scalar pow.Tensor_Scalar full_like
        """: (x, 2.0),
        """bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor bitwise_left_shift.Tensor
        bitwise_right_shift.Tensor floor_divide fmod.Tensor remainder.Tensor
        """: (whole, index + 1),
        """bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar bitwise_left_shift.Tensor_Scalar
        bitwise_right_shift.Tensor_Scalar __lshift__.Scalar __rshift__.Scalar fmod.Scalar
        remainder.Scalar
        """: (whole, 3),
        """all.dim any.dim argmax argmin cumprod cumsum prod.dim_int _safe_softmax squeeze.dim
        unsqueeze
        """: (x, 1),
        """all.dims any.dims amax amin logsumexp mean.dim squeeze.dims std.correction var.correction
        sum.dim_IntList""": (x, (1,)),
        "bitwise_not": (whole,),
        "addcdiv addcmul lerp.Tensor": (x, y, y),
        "lerp.Scalar": (x, y, 0.5),
        "pow.Scalar": (2.0, x),
        "threshold": (x, 1.0, 0.0),
        "transpose.int": (x, 0, 1),
        "permute": (x, (1, 0)),
        "masked_fill.Scalar": (x, x > 1, 0.0),
        "masked_fill.Tensor": (x, x > 1, np.zeros((), np.float32)),
        "where.self": (x > 1, x, y),
        "addmv": (vector, square, vector),
        "baddbmm": (cube, cube, cube),
        "dot": (vector, vector),
        "mv": (square, vector),
        "stack": ((x, y), 1),
        "diagonal_scatter": (square, vector, 0, 0, 1),
        "select_scatter": (x, vector, 1, 2),
        "slice_scatter": (x, square, 1, 1, 4, 1),
        "scatter.src scatter_add": (x, 0, index, y),
        "scatter.value": (x, 0, index, 1.0),
        "scatter_reduce.two": (x, 0, index, y, "mean"),
        "index_put": (x, (x > 1,), np.zeros((), np.float32)),
        "searchsorted.Tensor": (np.sort(x), y),
        "view.dtype": (x, np.dtype("int32")),
        "size.of": (x, 0),
        "size.ceil size.floor size.trunc size.float": (2.5,),
        """size.add size.and size.eq size.floordiv size.le size.lt size.max size.min size.mod
        size.mul size.ne size.or size.pow size.truediv
        """: (7, 2),
    }
    factories = {
        "arange eye scalar_tensor": (3,),
        "arange.start eye.m": (2, 5),
        "arange.start_step linspace": (1, 9, 3),
        "ones zeros": ((2, 3),),
        "full": ((2, 3), 1.5),
        "_to_copy": (x,),
    }
    for table, keywords in [(calls, {}), (factories, float64)]:
        for ops, arguments in table.items():
            for op in ops.split():
                yield Call(op if "." in op else f"{op}.default", arguments, keywords)
    yield Call("fedra.check", (x > 0, "It is not positive."), unused=frozenset([0]))
    yield Call("fedra.require", (True, "It has no rows."), unused=frozenset([0]))
    yield call("div.Scalar_mode", whole, 2, rounding_mode="floor")
    yield call("div.Tensor_mode", whole, whole, rounding_mode="trunc")
    yield call("sort.stable", x, stable=True, dim=0, outputs=2)
    yield call("var_mean.correction", x, (0,), correction=1, outputs=2)


def _calls_in(graph, x):
    """Each node of a graph, with the operands that it has when the graph is given `x`."""
    used = sorted({each.number for node in graph.nodes for each in node.references})
    found = play(attrs.evolve(graph, results=list(map(Reference, used))), [x])
    values, first = dict(zip(used, found, strict=True)), graph.inputs + len(graph.constants)

    def filled(argument):
        if isinstance(argument, Reference):
            value = values[argument.number]
            return torch_tensors.to_numpy(value).copy() if torch.is_tensor(value) else value
        return tuple(map(filled, argument)) if isinstance(argument, tuple) else argument

    for node in graph.nodes:
        keywords = {name: filled(value) for name, value in node.keywords.items()}
        outputs = range(node.outputs)
        unused = [at for at in outputs if at and not torch.is_tensor(values.get(first + at))]
        if node.op.endswith("backward.default") or node.op == "fedra.pull_back":
            unused = [at for at in outputs if node.outputs > 1 and first + at not in values]
        elif not node.op.startswith("fedra."):
            unused = []
        each = Call(node.op, filled(node.arguments), keywords, node.outputs, frozenset(unused))
        first += node.outputs
        if isinstance(values.get(first - 1), tuple):
            values[first - 1] = Made(each, node.outputs - 1)  # It is a pullback.
        yield each


@attrs.frozen
class Corpus:
    """The calls of each op, and a whole leaf with an argument for it."""

    calls: dict
    leaf: object
    argument: np.ndarray


def build():
    x = np.random.default_rng(0).random(_SHAPE, np.float32)
    whole = _captured(_whole, "float32[?,4,6,6]")
    fixed = fd.TensorType("float32", _SHAPE)
    leaves = [_captured(parts, fixed) for parts in (_activations, _images, _indices, _layers)]
    found = list(_written_calls())
    for leaf in [*leaves, whole]:
        found += _calls_in(graphs.runnable(leaf).graph, x)
    distinct = {}
    for each in found:
        distinct.setdefault(each.op, {}).setdefault(repr(each), each)
    return Corpus({op: [*x.values()][:_CALLS_PER_OP] for op, x in distinct.items()}, whole, x)
