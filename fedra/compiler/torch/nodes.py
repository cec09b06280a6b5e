"""The nodes of an exported PyTorch module, and how to run and edit them, on the driver.

A node is named by the path of its submodule and by its op, as in `layer1.0.conv1/conv2d`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.fx.node import map_aggregate
from torch.fx.traceback import annotate

from fedra import ordering
from fedra.compiler.failures import NodeError
from fedra.formats.tensorflow.nodes import Node, node_of, unused_name
from fedra.types import dtypes, torch_tensors

INPUT, OUTPUT, CONSTANT = "input", "output", "constant"
# PyTorch takes a size of 0 or 1 to be fixed, so the example that it exports has more rows.
EXAMPLE_ROWS = 2
# The key under which a node's name follows its ops through PyTorch's and ExecuTorch's passes.
ANNOTATION = "fedra_node"


@attrs.frozen
class Operand:
    """An argument of a call that is the node's input at this position."""

    position: int


@attrs.frozen(eq=False)
class Call:
    """What a node does: it calls a function on arguments, some of which are operands.

    Attributes:
        shape: That of the first result in the example that was exported, if the node is from there.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = attrs.field(factory=dict)
    shape: tuple[int, ...] = ()

    def __call__(self, operands: Sequence[Any]) -> Any:
        def filled(x: Any) -> Any:
            return operands[x.position] if isinstance(x, Operand) else x

        return self.function(
            *map_aggregate(self.args, filled), **map_aggregate(self.kwargs, filled)
        )


def call_of(node: Node) -> Call:
    return node._definition


def ports(nodes: Mapping[str, Node], kind: str) -> list[str]:
    """The tensors of the nodes that are an `INPUT`, or else an `OUTPUT`, in order."""
    count = sum(node.op == kind for node in nodes.values())
    return [f"{kind}_{number}:0" for number in range(count)]


def batch_norm(x: torch.Tensor, *operands: Any) -> Any:
    """Batch normalization for inference, by the op that Fedra captures."""
    *tensors, momentum, epsilon = operands
    return torch.native_batch_norm(x, *tensors, False, momentum, epsilon)


def unchanged(x: Any) -> Any:
    return x


def run(nodes: Mapping[str, Node], given: Mapping[str, Any], wanted: Sequence[str]) -> list[Any]:
    """Computes some tensors from those that are given."""
    values, needed = dict(given), needed_by(nodes, wanted)
    for node in nodes.values():
        if node.name in needed and node.op != INPUT:
            try:
                with annotate({ANNOTATION: node.name}):
                    result = call_of(node)([values[tensor] for tensor in node.inputs])
            except Exception as error:  # PyTorch has many exception classes.
                raise NodeError(node, error) from error
            results = result if isinstance(result, tuple | list) else [result]
            values.update(zip(node.outputs, results, strict=True))
    return [values[tensor] for tensor in wanted]


def needed_by(nodes: Mapping[str, Node], tensors: Iterable[str]) -> set[str]:
    """The names of the nodes that some tensors are computed by, however indirectly."""
    roots = list(map(node_of, tensors))
    return set(ordering.breadth_first(roots, lambda name: map(node_of, nodes[name].inputs)))


class Draft:
    """An editable copy of some nodes. Nodes and tensors are named as in the original."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes = dict(nodes)

    def add(
        self, name: str, op: str, call: Call, inputs: Sequence[str], types: Sequence[str]
    ) -> Node:
        """Adds a node under a name that is free."""
        name = unused_name(name, self.nodes)
        self.nodes[name] = Node(name, op, tuple(inputs), (), tuple(types), call)
        return self.nodes[name]

    def constant(self, name: str, value: torch.Tensor) -> str:
        own = value.detach().clone(memory_format=torch.contiguous_format)
        dtype = dtypes.name_of(torch_tensors.dtype_of(own))
        return self.add(name, CONSTANT, Call(unchanged, (own,)), (), [dtype]).outputs[0]

    def apply(self, name: str, function: Callable[..., Any], tensor: str, *settings: Any) -> str:
        """Adds a call of a function on one tensor, whose result is a float32 tensor."""
        call = Call(function, (Operand(0), *settings))
        return self.add(name, function.__name__, call, [tensor], ["float32"]).outputs[0]

    def replace(self, node: Node, call: Call, inputs: Sequence[str]) -> None:
        """Has a node make another call. It keeps its name and its op, which filters may test."""
        self.nodes[node.name] = attrs.evolve(node, inputs=tuple(inputs), definition=call)

    def set_input(self, node: Node, position: int, tensor: str) -> None:
        now = self.nodes[node.name]
        self.replace(
            now, call_of(now), [*now.inputs[:position], tensor, *now.inputs[position + 1 :]]
        )

    def redirect(self, old: str, new: str, readers: Iterable[Node]) -> None:
        """Makes the `readers` read the tensor `new` wherever they first read `old`."""
        for reader in readers:
            for position, tensor in enumerate(reader.inputs):
                if tensor == old:
                    self.set_input(reader, position, new)

    def finish(self) -> dict[str, Node]:
        """The nodes in execution order, without those that no output needs."""
        ends = ports(self.nodes, INPUT) + ports(self.nodes, OUTPUT)
        needed = needed_by(self.nodes, ends)
        needs = {
            name: list(dict.fromkeys(map(node_of, node.inputs)))
            for name, node in self.nodes.items()
            if name in needed
        }
        return {name: self.nodes[name] for name in ordering.topological_order(needs)}
