"""Changes to a graph that make it safe to run anywhere. They are made whenever it is compiled.

Some of TensorFlow's kernels leave part of an output unset, so that it holds whatever was in that
memory before, which may be another driver's data. A few never return for certain inputs, and cannot
be cancelled. And cuDNN's run only on a GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedra.formats.tensorflow import cudnn
from fedra.formats.tensorflow.graph_defs import GraphDef, NodeDef, nodes_in
from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.scopes import Scope

Tensors = tuple[tf.Tensor, ...]
# From a node's attributes, inputs and outputs to the outputs that should change, by position.
Filling = Callable[[dict[str, Any], Tensors, Tensors], dict[int, tf.Tensor]]


def repair(graph: GraphDef) -> None:
    """Changes a graph in place."""
    if not any(map(_needs_repair, nodes_in(graph))):
        return
    for function in [None, *graph.library.function]:
        scope = Scope(graph, function)
        if any(node.op.endswith("Enter") for node in scope.nodes.values()):
            continue  # New constants would be outside a loop of TensorFlow 1. Workers refuse those.
        for node in list(filter(_needs_repair, scope.nodes.values())):
            if node.op == "Empty":
                node.attr["init"].b = True
            elif node.op in _FILLINGS:
                _fill_outputs(scope, node)
            elif node.op in _REFUSALS:
                _guard_inputs(scope, node)
            else:
                _replace_cudnn(scope, node)


def _needs_repair(node: NodeDef) -> bool:
    is_listed = node.op == "Empty" or node.op in _FILLINGS or node.op in _REFUSALS
    return is_listed or cudnn.is_portable(node)


def _fill_outputs(scope: Scope, node: NodeDef) -> None:
    readers, inputs = list(scope.nodes.values()), scope.inputs_of(node)
    outputs = scope.outputs_of(node)
    flags = tuple(item for item in attributes_of(node).items() if isinstance(item[1], bool))
    filled = scope.apply(
        _filled, [*inputs, *outputs], f"{node.name}/fill", op=node.op, cut=len(inputs), flags=flags
    )
    changes = {old: new for (old, _), (new, _) in zip(outputs, filled, strict=True)}
    scope.redirect(changes, readers)


def _filled(*tensors: tf.Tensor, op: str, cut: int, flags: Any) -> list[tf.Tensor]:
    inputs, outputs = tensors[:cut], tensors[cut:]
    changed = _FILLINGS[op](dict(flags), inputs, outputs)
    return [changed.get(position, output) for position, output in enumerate(outputs)]


def _guard_inputs(scope: Scope, node: NodeDef) -> None:
    ((guarded, _),) = scope.apply(_guarded, scope.inputs_of(node), f"{node.name}/guard", op=node.op)
    node.input[0] = guarded


def _guarded(*inputs: tf.Tensor, op: str) -> tf.Tensor:
    """The first input, once all have passed."""
    problem, is_bad = _REFUSALS[op]
    is_good = ~tf.reduce_any(is_bad(*inputs))
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=is_good, data=[f"{op} got {problem}"])]
    ):
        return tf.identity(inputs[0])


def _replace_cudnn(scope: Scope, node: NodeDef) -> None:
    form, settings = cudnn.portable_form(node)
    readers = list(scope.nodes.values())
    results = scope.apply(form, scope.inputs_of(node), f"{node.name}/portable", **settings)
    changes = {
        old: new for (old, _), (new, _) in zip(scope.outputs_of(node), results, strict=False)
    }
    scope.redirect(changes, readers)
    waits = [edge for edge in node.input if edge.startswith("^")]
    node.CopyFrom(NodeDef(name=node.name, op="NoOp", input=waits))  # Others may wait for it.


def _zeros_unless(is_set: Any, outputs: Tensors, *positions: int) -> dict[int, tf.Tensor]:
    return {n: tf.where(is_set, outputs[n], tf.zeros_like(outputs[n])) for n in positions}


def _stand_in(_: Any, __: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """The gradient of a branch has these in place of what the other branch would compute."""
    is_handle = outputs[0].dtype in (tf.resource, tf.variant)
    return {} if is_handle else {0: tf.zeros_like(outputs[0])}


def _vectors(flags: dict[str, Any], _: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """A decomposition has outputs for its vectors, even if it is not to compute them."""
    if flags.get("compute_v") or flags.get("compute_uv"):
        return {}
    return {n: tf.zeros_like(outputs[n]) for n in range(1, len(outputs))}


def _upper_triangle(_: Any, __: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """It is not set for a matrix that is not positive definite."""
    return {0: tf.linalg.band_part(outputs[0], -1, 0)}


def _result_for_no_input(
    position: int, _: Any, inputs: Tensors, outputs: Tensors
) -> dict[int, tf.Tensor]:
    return _zeros_unless(tf.size(inputs[position], tf.int64) > 0, outputs, 0)


def _saved_statistics(flags: Any, inputs: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """Batch normalization sets them only in training, and only if the batch has rows."""
    return _zeros_unless(flags["is_training"] and tf.size(inputs[0], tf.int64) > 0, outputs, 3, 4)


def _gates_after_the_end(_: Any, inputs: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    steps = tf.range(tf.shape(outputs[0], tf.int64)[0])
    return _zeros_unless((steps < inputs[0])[:, None, None], outputs, 0, 2, 3, 4, 5)


def _has_nan(*tensors: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_any(tf.not_equal(tensor, tensor)) for tensor in tensors]


def _is_singular(matrices: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.linalg.slogdet(matrices)[0], 0)


def _by_op(table: dict[str, Any]) -> dict[str, Any]:
    return {op: entry for ops, entry in table.items() for op in ops.split()}


_FILLINGS: dict[str, Filling] = _by_op(
    {
        "FakeParam": _stand_in,
        "BatchSelfAdjointEigV2 BatchSvd Eig SelfAdjointEigV2 Svd": _vectors,
        "BatchCholesky Cholesky": _upper_triangle,
        "BatchMatrixSolveLs IRFFT IRFFT2D IRFFT3D MatrixSolveLs RFFT RFFT2D RFFT3D": (
            functools.partial(_result_for_no_input, 0)
        ),
        "SparseSegmentMeanGrad SparseSegmentSqrtNGrad SparseSegmentSumGrad": (
            functools.partial(_result_for_no_input, 1)
        ),
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _saved_statistics,
        "BlockLSTM BlockLSTMV2": _gates_after_the_end,
    }
)
# For each op, what it must not get, and a test for that.
_REFUSALS: dict[str, tuple[str, Callable[..., Any]]] = _by_op(
    {
        "RandomPoisson RandomPoissonV2 StatelessRandomPoisson": (
            "a rate that is NaN",
            lambda *inputs: _has_nan(inputs[-1]),
        ),
        "StatelessRandomBinomial StatefulRandomBinomial": (
            "a count or a probability that is NaN",
            lambda *inputs: _has_nan(*inputs[-2:]),
        ),
        "MatrixLogarithm": ("a matrix that has no inverse", _is_singular),
    }
)
