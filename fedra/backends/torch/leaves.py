"""Writes the graph of a PyTorch leaf onto a tape, on a driver or a worker."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from fedra.backends.eager.engine import Run
from fedra.backends.eager.tape import Register, Tape
from fedra.backends.torch import guards, own_ops, products, signatures
from fedra.backends.torch.devices import Device, dtype_of
from fedra.errors import ExecutionError
from fedra.formats.aten import graphs
from fedra.formats.aten.graphs import Graph, Node, Reference
from fedra.ir.leaf import Leaf
from fedra.types import TensorType
from fedra.types.relations import tensors_of

Ops = Mapping[str, Callable[..., Any]]

# These take half as long to call as the same overloads do by way of `torch.ops`.
_QUICK_CALLS: Ops = {
    "addmm.default": products.plus_bias,
    "mm.default": products.of_matrices,
    "relu.default": torch.relu,
    "reshape.default": torch.reshape,
    "t.default": torch.t,
    "transpose.int": torch.transpose,
}
_OVERLAPPING_VIEWS = ("expand.default", "unfold.default")
WITH_EFFECT = ("fedra.check", "fedra.require")


def add_leaf(
    tape: Tape, run: Register, device: Device, leaf: Leaf, operands: Sequence[Register]
) -> list[Register]:
    captured = graphs.runnable(leaf)
    if captured.for_one_row is None:
        results = Writer(tape, run, device, own_ops.OPS).add(captured.graph, operands)
        return list(_checked(tape, results, _result_types(leaf)))
    # A result may be an argument.
    outputs = [Register(sources=tuple(operands), is_writable=False) for _ in captured.graph.results]
    tape.call(_as_one_call(leaf, device), [run, *operands], tuple(outputs), has_effect=True)
    return outputs


def player_of(graph: Graph, device: Device, ops: Ops = own_ops.OPS) -> Callable[..., Sequence[Any]]:
    """A function from a `Run` and the inputs of a graph to its results."""
    tape = Tape()
    run, *inputs = (tape.input() for _ in range(1 + graph.inputs))
    play = tape.finish(Writer(tape, run, device, ops).add(graph, inputs)).player()
    return lambda *arguments: play(arguments)


def _as_one_call(leaf: Leaf, device: Device) -> Callable[..., Sequence[Any]]:
    captured, check_types = graphs.runnable(leaf), _type_check(_result_types(leaf))
    general = player_of(captured.graph, device)
    for_one_row = captured.for_one_row and player_of(captured.for_one_row, device)
    parameter = leaf.type_signature.parameter
    shapes = [type_.shape or () for type_ in tensors_of(parameter)] if parameter else []
    unknown = [(at, shape.index(None)) for at, shape in enumerate(shapes) if None in shape][:1]

    def play(run: Run, *inputs: torch.Tensor) -> tuple[Any, ...]:
        is_one_row = any(inputs[at].shape[axis] == 1 for at, axis in unknown)
        results = (for_one_row if for_one_row and is_one_row else general)(run, *inputs)
        return tuple(check_types(*results))

    return play


def _result_types(leaf: Leaf) -> Sequence[TensorType]:
    return tensors_of(leaf.type_signature.result)


def _checked(
    tape: Tape, results: Sequence[Register], types: Sequence[TensorType]
) -> Iterator[Register]:
    """The results, by way of a check of each one's type. One that is not used is not computed."""
    for result, type_ in zip(results, types, strict=True):
        output = Register(sources=(result,), factors=result.factors)
        yield tape.call(_type_check([type_]), [result], (output,))[0]


def _type_check(types: Sequence[TensorType]) -> Callable[..., Sequence[Any]]:
    """A graph may not keep to the type that its leaf declares, and nothing later would notice."""
    expected = [(dtype_of(type_.dtype), type_.shape, type_.admits_shape) for type_ in types]

    def check(*results: Any) -> tuple[Any, ...]:
        for x, (dtype, shape, admits) in zip(results, expected, strict=True):
            is_tensor = isinstance(x, torch.Tensor) and x.dtype is dtype
            if not (is_tensor and (x.shape == shape or admits(tuple(x.shape)))):
                raise ExecutionError("The results do not have the leaf's type.")
        return results

    return check


@attrs.frozen
class Writer:
    """Writes ops onto a tape. `values` has the register of each value by its number."""

    tape: Tape
    run: Register
    device: Device
    ops: Ops
    # For each transpose, the matrix that it is of. Gradients are often transposed twice.
    _transposed: dict[Register, Register] = attrs.field(factory=dict, init=False)

    def add(self, graph: Graph, inputs: Sequence[Register]) -> list[Register]:
        signatures.check(graph)
        values = [*inputs, *(Register(self.device.place(x)) for x in graph.constants)]
        for node in graph.nodes:
            values += self.add_node(node, values)
        return [values[result.number] for result in graph.results]

    def add_node(self, node: Node, values: Sequence[Register]) -> Sequence[Register]:
        group, function = graphs.allowed_ops()[node.op], self._function_of(node.op)
        given = [*node.arguments, *node.keywords.values()]
        operands = [self._register_of(argument, values) for argument in given]
        if node.op == "t.default" and operands[0] in self._transposed:
            return [self._transposed[operands[0]]]
        if node.keywords:
            function = functools.partial(_with_keywords, function, tuple(node.keywords))
        if node.op in guards.GUARDS or node.op in own_ops.TAKING_THE_RUN:
            operands.insert(0, self.run)
        outputs = [Register() for _ in range(node.outputs)]
        if group == "views":
            base = self._register_of(node.arguments[0], values)
            outputs = [Register(sources=(base,), is_writable=node.op not in _OVERLAPPING_VIEWS)]
        elif node.op in own_ops.WITH_PULLBACK and outputs:
            outputs[-1] = Register(sources=(*operands, *outputs[:-1]), is_writable=False)
        elif node.op == "fedra.pull_back":  # Two biases may get the same tensor as their gradient.
            outputs = [Register(is_writable=False) for _ in outputs]
        if node.op == "t.default":
            self._transposed.update(dict.fromkeys(outputs, operands[0]))
        elif node.op == "mm.default":
            outputs = [Register(factors=tuple(operands))]
        if node.outputs > 1:
            function = functools.partial(_with_outputs, function, node.outputs)
        where = tuple(outputs) if node.outputs > 1 else next(iter(outputs), None)
        self.tape.call(function, operands, where, has_effect=node.op in WITH_EFFECT)
        return outputs

    def _function_of(self, op: str) -> Callable[..., Any]:
        if op in self.ops:
            function = self.ops[op]
        else:
            function = _QUICK_CALLS.get(op) or signatures.overload_of(op)
        if graphs.allowed_ops()[op] == "factories" or op == "fedra.fresh_key":
            function = functools.partial(function, device=self.device.location)
        return functools.partial(guards.GUARDS[op], function) if op in guards.GUARDS else function

    def _register_of(self, argument: Any, values: Sequence[Register]) -> Register:
        if isinstance(argument, Reference):
            return values[argument.number]
        if not isinstance(argument, tuple):
            return Register(dtype_of(argument) if isinstance(argument, np.dtype) else argument)
        parts = tuple(self._register_of(part, values) for part in argument)
        if all(part.is_constant for part in parts):
            return Register([part.value for part in parts])
        return self.tape.call(_list_of, parts, Register(sources=parts, is_writable=False))


def _list_of(*parts: Any) -> list[Any]:
    return list(parts)


def _with_keywords(function: Callable[..., Any], names: Sequence[str], *operands: Any) -> Any:
    first = len(operands) - len(names)
    return function(*operands[:first], **dict(zip(names, operands[first:], strict=True)))


def _with_outputs(function: Callable[..., Any], count: int, *operands: Any) -> Sequence[Any]:
    outputs = function(*operands)
    if not isinstance(outputs, tuple) or len(outputs) != count:
        raise ValueError(f"An op does not give {count} results.")
    return outputs
