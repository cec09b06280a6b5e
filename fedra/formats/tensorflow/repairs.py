"""Repairs a graph so that it is safe to run anywhere, on the driver or worker that compiles it.

Some of TensorFlow's kernels leave part of an output uninitialized, so it holds whatever was in that
memory before, which may be another driver's data. Those parts are set to zero. A few kernels never
return for certain inputs and cannot be cancelled, so an assertion goes before them. cuDNN's ops run
only on a GPU, so ordinary ops replace them.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fedra.formats.tensorflow import cudnn
from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, nodes_in
from fedra.formats.tensorflow.scopes import Scope

Tensors = tuple[tf.Tensor, ...]
# A function that takes a node's boolean attributes, inputs and outputs, and returns replacements
# for the outputs that may be uninitialized, by position.
Filling = Callable[[dict[str, Any], Tensors, Tensors], dict[int, tf.Tensor]]


def repair(graph: GraphDef) -> None:
    """Changes a graph in place."""
    if not any(map(_needs_repair, nodes_in(graph))):
        return
    for function in [None, *graph.library.function]:
        scope = Scope(graph, function)
        if any(node.op.endswith("Enter") for node in scope.nodes.values()):
            # New constants would land outside a TensorFlow 1 loop. Workers refuse such loops.
            continue
        for node in list(filter(_needs_repair, scope.nodes.values())):
            if node.op == "Empty":
                node.attr["init"].b = True
            elif node.op in _FILLINGS:
                _fill_outputs(scope, node)
            elif node.op in _BAD_INPUTS:
                _guard_inputs(scope, node)
            else:
                _replace_cudnn(scope, node)


def _needs_repair(node: NodeDef) -> bool:
    is_listed = node.op == "Empty" or node.op in _FILLINGS or node.op in _BAD_INPUTS
    return is_listed or cudnn.is_portable(node)


def _fill_outputs(scope: Scope, node: NodeDef) -> None:
    readers, inputs = list(scope.nodes.values()), scope.inputs_of(node)
    outputs = scope.outputs_of(node)
    flags = tuple(item for item in attributes_of(node).items() if isinstance(item[1], bool))
    settings = {"op": node.op, "input_count": len(inputs), "flags": flags}
    filled = scope.apply(_filled, [*inputs, *outputs], f"{node.name}/fill", **settings)
    changes = {old: new for (old, _), (new, _) in zip(outputs, filled, strict=True)}
    scope.redirect(changes, readers)


def _filled(*tensors: tf.Tensor, op: str, input_count: int, flags: Any) -> list[tf.Tensor]:
    inputs, outputs = tensors[:input_count], tensors[input_count:]
    changed = _FILLINGS[op](dict(flags), inputs, outputs)
    return [changed.get(position, output) for position, output in enumerate(outputs)]


def _guard_inputs(scope: Scope, node: NodeDef) -> None:
    ((guarded, _),) = scope.apply(_guarded, scope.inputs_of(node), f"{node.name}/guard", op=node.op)
    node.input[0] = guarded


def _guarded(*inputs: tf.Tensor, op: str) -> tf.Tensor:
    """Returns the first input, after asserting that the inputs are safe for the op."""
    problem, is_bad = _BAD_INPUTS[op]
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
    control_inputs = [edge for edge in node.input if edge.startswith("^")]
    # The node remains as a `NoOp`, because others may have a control dependency on it.
    node.CopyFrom(NodeDef(name=node.name, op="NoOp", input=control_inputs))


def _zeros_unless(is_set: Any, outputs: Tensors, *positions: int) -> dict[int, tf.Tensor]:
    return {n: tf.where(is_set, outputs[n], tf.zeros_like(outputs[n])) for n in positions}


def _fake_parameter(_: Any, __: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """The gradient of a branch has a `FakeParam` for each value that only the other computes."""
    is_handle = outputs[0].dtype in (tf.resource, tf.variant)
    return {} if is_handle else {0: tf.zeros_like(outputs[0])}


def _vectors(flags: dict[str, Any], _: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """A decomposition has outputs for its vectors even when it is told not to compute them."""
    if flags.get("compute_v") or flags.get("compute_uv"):
        return {}
    return {n: tf.zeros_like(outputs[n]) for n in range(1, len(outputs))}


def _upper_triangle(_: Any, __: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """Cholesky leaves the upper triangle unset if the matrix is not positive definite."""
    return {0: tf.linalg.band_part(outputs[0], -1, 0)}


def _result_for_no_input(
    position: int, _: Any, inputs: Tensors, outputs: Tensors
) -> dict[int, tf.Tensor]:
    """These ops leave their result unset if the input at `position` is empty."""
    return _zeros_unless(tf.size(inputs[position], tf.int64) > 0, outputs, 0)


def _saved_statistics(flags: Any, inputs: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """Batch normalization sets its saved statistics only in training, on a batch with rows."""
    return _zeros_unless(flags["is_training"] and tf.size(inputs[0], tf.int64) > 0, outputs, 3, 4)


def _gates_after_the_end(_: Any, inputs: Tensors, outputs: Tensors) -> dict[int, tf.Tensor]:
    """A block LSTM leaves its gates unset for the steps after the longest sequence has ended."""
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
        "FakeParam": _fake_parameter,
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
# For each op that can hang, a description of the inputs that cause it, and a test for them.
_BAD_INPUTS: dict[str, tuple[str, Callable[..., Any]]] = _by_op(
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
