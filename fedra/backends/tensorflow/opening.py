"""Opens a TensorFlow leaf for the planning of lockstep, on a driver or a worker."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedra.arrays.array import Array
from fedra.arrays.graph import INPUT, Graph, Node, placeholder
from fedra.backends.tensorflow import batching, cross_entropy, onednn, pooling
from fedra.formats.tensorflow import graph_defs
from fedra.formats.tensorflow import nodes as op_nodes
from fedra.formats.tensorflow.protos import GraphDef
from fedra.graph.structure import OpGraph
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep import opened as planning
from fedra.planner.lockstep.opened import OPAQUE, TRIAL_ROWS, Op, Opened, UnsuitableError, entrywise
from fedra.planner.lockstep.tracing import ancestors
from fedra.types import TensorType, dtypes
from fedra.types.relations import tensors_of

_REPEATING = ("BroadcastTo", "ExpandDims", "Identity", "Reshape", "Tile")
_OF_TENSORFLOW_1 = ("Enter", "Merge", "Switch")


def opened(leaf: Leaf) -> Opened:
    runnable = graph_defs.runnable(pooling.with_quick_gradients(leaf))
    graph, signature = (
        OpGraph(attrs.evolve(leaf, payload=runnable.SerializeToString())),
        leaf.type_signature,
    )
    if any(node.op.endswith(_OF_TENSORFLOW_1) for node in graph.nodes.values()):
        raise UnsuitableError(f"{leaf.name} has the control flow of TensorFlow 1")
    given = tensors_of(signature.parameter) if signature.parameter else []
    values = dict(zip(graph.inputs, map(placeholder, given), strict=True))
    first, second = (_imported(graph, values, rows) for rows in TRIAL_ROWS)
    shapes: dict[Node, Any] = {}
    checks = []
    for name, node in graph.nodes.items():
        if f"{name}:0" in graph.inputs:
            continue
        tried, again = (trial.get_operation_by_name(name) for trial in (first, second))
        seen = list(map(_type_of, tried.outputs))
        types = list(map(planning.common_type, seen, map(_type_of, again.outputs)))
        types = _also_for_one_row(tried, types)
        nodes = _nodes_of(graph, node, tried, values, types)
        values.update((f"{name}:{index}", new) for index, new in enumerate(nodes))
        shapes.update((x, t.shape) for x, t in zip(nodes, seen, strict=False) if t.static_shape)
        if not node.outputs and (node.inputs or node.control_inputs):
            checks += nodes
    declared = zip(graph.outputs, tensors_of(signature.result), strict=True)
    results = [planning.as_declared(values[name], type_) for name, type_ in declared]
    inputs = [values[name] for name in graph.inputs]
    takes_one_row = not any(map(_squeezes_any_axis, first.get_operations()))
    return Opened(Graph(inputs, results + checks), shapes, takes_one_row)


def add_native(
    is_on_cpu: bool, uses_onednn: bool, *operands: Any, op: Op, are_batched: Sequence[bool] = ()
) -> Any:
    """Adds a native op to the current graph. Returns its output, or a list of them."""
    (node, functions), count = op.definition, len(operands) - op.waits
    if functions:
        tf.graph_util.import_graph_def(GraphDef(library={"function": functions}))
    attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    ran = []

    def add(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        inputs = tuple(map(graph.capture, inputs)) if graph.building_function else inputs
        is_loss = is_on_cpu and node.op == cross_entropy.OP
        if is_loss and (form := cross_entropy.quicker_form(inputs[0], any(are_batched))):
            return form(*inputs)
        ran.append(graph.create_op(node.op, list(inputs), name=op.name, attrs=attributes))
        return ran[-1].outputs

    with tf.control_dependencies(operands[count:]):
        if any(are_batched):
            call = batching.Call(add, operands[:count], are_batched)
            outputs = batching.add_for_group(node.op, call)
        else:
            outputs = add(*operands[:count])
    if uses_onednn:
        outputs = [onednn.outputs_of(x.op)[x.value_index] for x in outputs]
    if outputs:
        return outputs if outputs[1:] else outputs[0]
    with tf.control_dependencies(ran):
        return tf.identity(True)


def add_rows(
    is_on_cpu: bool, table: tf.Tensor, rows: tf.Tensor, ids: tf.Tensor, shape: Sequence[int]
) -> tf.Tensor:
    """On a CPU, a scatter copies the table, so one that a loop carries is changed in place."""
    is_carried = table.graph.building_function and table.op.type == "Placeholder"
    # The sum of a large model starts as a scalar.
    table = tf.broadcast_to(table, shape) if table.shape.rank is None else table
    if not (is_on_cpu and is_carried and shape[0] <= tf.int32.max):
        return tf.tensor_scatter_nd_add(table, ids[:, None], rows)
    own = tf.raw_ops.Snapshot(input=table)  # This copies it only if something else holds it too.
    return tf.raw_ops.InplaceAdd(x=own, i=tf.cast(ids, tf.int32), v=rows)


def _imported(graph: OpGraph, inputs: Mapping[str, Node], rows: int) -> tf.Graph:
    """The graph with each unknown size of its inputs set to `rows`, and its shapes inferred."""
    whole = GraphDef(
        node=[graph.definitions[name] for name in graph.nodes],
        versions=graph_defs.parse(graph.leaf.payload).versions,
        library={"function": graph.functions.values()},
    )
    for node in whole.node:
        if given := inputs.get(f"{node.name}:0"):
            shape = tf.TensorShape(planning.trial_shape(given.type, rows))
            node.attr["shape"].shape.CopyFrom(shape.as_proto())
    try:
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(whole, name="")
    except (ValueError, tf.errors.OpError):
        raise UnsuitableError(f"{graph.leaf.name} does not take {rows} rows") from None
    return imported


def _type_of(tensor: tf.Tensor) -> TensorType:
    if tensor.dtype.name not in dtypes.NAMES:
        return OPAQUE
    return TensorType(tensor.dtype.name, None if tensor.shape.rank is None else list(tensor.shape))


def _squeezes_any_axis(op: tf.Operation) -> bool:
    return op.type == "Squeeze" and not op.get_attr("squeeze_dims")


def _also_for_one_row(op: tf.Operation, types: list[TensorType]) -> list[TensorType]:
    """The gradient of a broadcast sums over each axis of size 1, which the batch's may be too."""
    if op.type == "BroadcastGradientArgs":
        return [TensorType(type_.dtype, [None]) for type_ in types]
    loses_such_axes = (
        op.type == "Sum"
        and op.inputs[1].op.type == "BroadcastGradientArgs"
        and not op.get_attr("keep_dims")
        and all(reader.type == "Reshape" for reader in op.outputs[0].consumers())
    )
    return [OPAQUE] if loses_such_axes else types


def _nodes_of(
    graph: OpGraph,
    node: op_nodes.Node,
    tried: tf.Operation,
    values: Mapping[str, Node],
    types: Sequence[TensorType],
) -> list[Node]:
    operands = [values[name] for name in node.inputs]
    waits = [values[f"{name}:0"] for name in node.control_inputs if name != graph_defs.EFFECTS]
    # Checks run in any case, so an op that waits only for those need not.
    is_free = not any(graph.nodes[name].outputs for name in node.control_inputs)
    if node.op == "Identity" and is_free:
        return operands
    if node.op in _MEANINGS and is_free:
        meaning = functools.partial(_MEANINGS[node.op], tried, types[0])
        if found := planning.understood(meaning, operands, types[0]):
            return [found]
    own = graph.definitions[node.name]
    op = Op(
        node.op,
        (own, graph.functions_of([own])),
        is_batchable=batching.can_batch(tried),
        is_collective=node.op in batching.COLLECTIVE,
        repeats=node.op in _REPEATING,
        waits=len(waits),
    )
    return planning.native(op, operands + waits, types)


def _product(op: tf.Operation, _: TensorType, x: Array, y: Array) -> Array | None:
    x, y = x.T if op.get_attr("transpose_a") else x, y.T if op.get_attr("transpose_b") else y
    return planning.product(x, y)


def _lookup(op: tf.Operation, _: TensorType, table: Array, ids: Array, axis: Array) -> Array | None:
    is_of_rows = _constant_in(op.inputs[2]) == 0
    return planning.lookup(table, ids) if is_of_rows and not op.get_attr("batch_dims") else None


def _transpose(op: tf.Operation, _: TensorType, x: Array, order: Array) -> Array | None:
    given = op.inputs[1]
    if given.op.type == "InvertPermutation":  # An order of two axes is its own inverse.
        (given,) = given.op.inputs
    return x.T if _constant_in(given) == [1, 0] else None


def _power(op: tf.Operation, _: TensorType, x: Array, exponent: Array) -> Array | None:
    """A square, or its gradient. The kernel is slow, and Grappler does not always replace it."""
    given = op.inputs[1]
    if given.op.type == "Sub" and list(map(_constant_in, given.op.inputs)) == [2, 1]:
        return x
    return entrywise("multiply")(x, x) if _constant_in(given) == 2 else None


def _constant_in(x: tf.Tensor) -> Any:
    """The value of a constant, or None. What follows from a trial's shapes does not count."""
    while x.op.type == "Identity":
        (x,) = x.op.inputs
    return tf.get_static_value(x).tolist() if x.op.type == "Const" else None


def _sum(op: tf.Operation, _: TensorType, *addends: Array) -> Array | None:
    is_float = planning.is_matrix(addends[0].node.type)
    return functools.reduce(Array.__add__, addends) if is_float else None


def _unchanged(op: tf.Operation, type_: TensorType, x: Array, *shape: Array) -> Array | None:
    is_idle = planning.is_like_a_weight(type_) and x.node.type == type_
    return x if is_idle and all(map(_is_fixed, shape)) else None


def _lookup_gradient(
    op: tf.Operation, type_: TensorType, rows: Array, ids: Array, length: Array
) -> Array | None:
    return planning.lookup_gradient(rows, ids, type_) if _is_fixed(length) else None


def _is_fixed(sizes: Array) -> bool:
    """Whether some sizes are sure to be what they were in the trials, whatever the batch."""
    inputs = (node for node in ancestors([sizes.node]) if node.primitive == INPUT)
    return all(node.type.static_shape is not None for node in inputs)


def _plain(meaning: Callable[..., Array | None]) -> Callable[..., Array | None]:
    return lambda op, type_, *operands: meaning(*operands)


# Each takes the op as it was in a trial, the type of its result, and its operands.
_MEANINGS: dict[str, Callable[..., Array | None]] = {
    "MatMul": _product,
    "GatherV2": _lookup,
    "UnsortedSegmentSum": _lookup_gradient,
    "Transpose": _transpose,
    "AddN": _sum,
    "Pow": _power,
    **dict.fromkeys(["EnsureShape", "Reshape"], _unchanged),
    **dict.fromkeys(["Add", "AddV2"], _plain(entrywise("add"))),
    "Sub": _plain(entrywise("subtract")),
    "Neg": _plain(entrywise("negative")),
    "Mul": _plain(entrywise("multiply")),
    "RealDiv": _plain(entrywise("divide")),
}
