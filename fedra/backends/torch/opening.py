"""Opens a PyTorch leaf for the planning of lockstep, on a driver or a worker.

A stored graph has no shapes, so they are found by running it on batches of zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedra.arrays.array import Array, apply, to_array
from fedra.arrays.extensions import scale
from fedra.arrays.graph import Graph, Node, placeholder
from fedra.backends.eager.engine import Run
from fedra.backends.eager.tape import Register, Tape
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import batching, devices, guards, leaves, own_ops, signatures
from fedra.formats.aten import graphs
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep import opened as planning
from fedra.planner.lockstep.opened import (
    OPAQUE,
    TRIAL_ROWS,
    Op,
    Opened,
    UnsuitableError,
    entrywise,
    product,
)
from fedra.types import TensorType, torch_tensors
from fedra.types.relations import tensors_of

_REPEATING = ("expand.default", "reshape.default", "unsqueeze.default")


def opened(leaf: Leaf) -> Opened:
    captured, signature = graphs.runnable(leaf), leaf.type_signature
    graph, given = captured.graph, tensors_of(signature.parameter) if signature.parameter else []
    signatures.check(graph)
    first, second = (_types_in(graph, given, rows) for rows in TRIAL_ROWS)
    inputs = list(map(placeholder, given))
    values = [*inputs, *(apply("constant", value=x).node for x in graph.constants)]
    shapes: dict[Node, Any] = {}
    conditions = []
    for call, tried, again in zip(graph.nodes, first, second, strict=True):
        nodes = _nodes_of(call, values, list(map(planning.common_type, tried, again)))
        shapes.update((node, type_.shape) for node, type_ in zip(nodes, tried, strict=False))
        values += nodes[: call.outputs]
        if call.op in leaves.WITH_EFFECT:
            conditions += nodes
    declared = list(zip(graph.results, tensors_of(signature.result), strict=True))
    if not all(type_.is_assignable_from(values[x.number].type) for x, type_ in declared):
        raise UnsuitableError(f"the results of {leaf.name} may not have its type")
    results = [planning.as_declared(values[x.number], type_) for x, type_ in declared]
    known = {node: shape for node, shape in shapes.items() if shape is not None}
    return Opened(Graph(inputs, results + conditions), known, captured.for_one_row is None)


def add_native(
    tape: Tape, run: Register, device: devices.Device, node: Node, operands: Sequence[Register]
) -> Any:
    """Adds a native node to a tape. Returns a register, or a tuple for several results."""
    call, are_batched = node.options["op"].definition, node.options.get("are_batched")
    if call is None:
        check = functools.partial(_of_type, node.type)
        return tape.call(check, operands, Register(sources=tuple(operands)))
    has_effect = call.op in leaves.WITH_EFFECT
    if are_batched is None:
        outputs = tuple(leaves.Writer(tape, run, device, own_ops.OPS).add_node(call, operands))
    else:
        rule, play = batching.rule_for(call), _player_of(call, device)
        outputs = tape.call(
            lambda run, *given: rule(play, run, given, are_batched),
            [run, *operands],
            tuple(
                Register(sources=tuple(operands), is_writable=False) for _ in range(call.outputs)
            ),
            has_effect=has_effect,
        )
    if has_effect or not outputs:
        return Register(device.place(np.True_))
    return outputs[0] if len(outputs) == 1 else outputs


def _of_type(type_: TensorType, x: torch.Tensor) -> torch.Tensor:
    guards.require(type_.admits_shape(tuple(x.shape)), "A size is not what it was in the trials.")
    return x


def _player_of(call: graphs.Node, device: devices.Device) -> Callable[..., Sequence[Any]]:
    """A function from a `Run` and the operands of one op to its results."""
    tape = Tape()
    run, *operands = (tape.input() for _ in (None, *call.references))
    play = tape.finish(
        leaves.Writer(tape, run, device, own_ops.OPS).add_node(call, operands)
    ).player()
    return lambda *arguments: play(arguments)


def _types_in(
    graph: graphs.Graph, given: Sequence[TensorType], rows: int
) -> list[list[TensorType]]:
    """The types of each node's outputs, if each unknown size is `rows`."""
    tape, device, found = Tape(), devices.named("CPU:0", zero_copy=True), []

    def note(*outputs: Any) -> None:
        found.append(list(map(_type_of, outputs)))

    writer = leaves.Writer(tape, tape.input(), device, own_ops.OPS)
    # NumPy's zeros take no memory until they are written to.
    zeros = [np.zeros(planning.trial_shape(type_, rows), type_.dtype) for type_ in given]
    values = [Register(device.place(x)) for x in (*zeros, *graph.constants)]
    for call in graph.nodes:
        outputs = writer.add_node(call, values)
        tape.call(note, outputs, has_effect=True)
        values += outputs
    tape.finish([]).player()([Run(Cancellation(), puts_off_checks=True)])
    return found


def _type_of(x: Any) -> TensorType:
    is_tensor = isinstance(x, torch.Tensor)
    return TensorType(torch_tensors.dtype_of(x), tuple(x.shape)) if is_tensor else OPAQUE


def _nodes_of(call: graphs.Node, values: Sequence[Node], types: Sequence[TensorType]) -> list[Node]:
    given = [values[x.number] if isinstance(x, graphs.Reference) else x for x in call.arguments]
    if call.op == "ones_like.default" and types and types[0].shape == ():
        # Backpropagation starts from this. It would keep the value of a penalty from being pruned.
        return [to_array(1, types[0].dtype).node]
    is_plain = all(type(x) in (int, float) for x in call.keywords.values())
    if call.op in _MEANINGS and is_plain and call.outputs:
        meaning = functools.partial(_MEANINGS[call.op], **call.keywords)
        if node := planning.understood(meaning, given, types[0]):
            return [node]
    operands = [values[x.number] for x in call.references]
    if call.op == "index.Tensor" and any(x.type.dtype == bool for x in operands[1:]):
        raise UnsuitableError("a shape depends on the values in a mask")
    op = Op(
        call.op.removesuffix(".default"),
        call.renumbered(),
        is_batchable=graphs.allowed_ops()[call.op] != "alone",
        is_collective=call.op in ("size.of", *leaves.WITH_EFFECT),
        repeats=call.op in _REPEATING,
    )
    nodes = planning.native(op, operands, [] if call.op in leaves.WITH_EFFECT else types)
    # With no definition, this op only checks the shape of its operand.
    check = Op(op.name, None, is_batchable=True, is_collective=False, repeats=True)
    return [
        planning.native(check, [x], [x.type])[0] if _may_be_chance(x.type, operands) else x
        for x in nodes
    ]


def _may_be_chance(result: TensorType, operands: Sequence[Node]) -> bool:
    """Whether a size may have been the same in both trials by chance, as that of `x[::4]` is."""
    shapes = [x.type.shape for x in operands]
    if not result.shape:
        return False
    return any(shape is None or shape.count(None) > result.shape.count(None) for shape in shapes)


def _with_alpha(primitive: str) -> Callable[..., Array | None]:
    def meaning(x: Array, y: Any, alpha: float = 1) -> Array | None:
        if not isinstance(x, Array) or not isinstance(y, Array):
            return None
        return entrywise(primitive)(x, y if alpha == 1 else y * alpha)

    return meaning


def _affine(bias: Array, x: Array, y: Array, **factors: float) -> Array | None:
    found = None if factors else product(x, y)
    return None if found is None else apply("add", found, bias)


def _lookup_gradient(
    gradient: Array, ids: Array, length: Any, padding: Any, is_by_frequency: Any
) -> Array | None:
    if is_by_frequency or type(length) is not int or type(padding) is not int:
        return None
    if padding >= 0:
        gradient = scale(gradient, (ids != padding)[..., None].astype(gradient.dtype))
    table = TensorType(gradient.dtype, (length, gradient.shape[-1]))
    return planning.lookup_gradient(gradient, ids, table)


_MEANINGS: dict[str, Callable[..., Array | None]] = {
    "mm.default": product,
    "addmm.default": _affine,
    "t.default": lambda x: x.T,
    "add.Tensor": _with_alpha("add"),
    "sub.Tensor": _with_alpha("subtract"),
    "neg.default": entrywise("negative"),
    **dict.fromkeys(["mul.Tensor", "mul.Scalar"], entrywise("multiply")),
    **dict.fromkeys(["div.Tensor", "div.Scalar"], entrywise("divide")),
    "embedding.default": lambda table, ids, *_: planning.lookup(table, ids),
    "embedding_dense_backward.default": _lookup_gradient,
}
