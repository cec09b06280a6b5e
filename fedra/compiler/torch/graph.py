"""A PyTorch module as the compiler's stages see it, on the driver.

What workers measure is captured from this graph as an ordinary PyTorch leaf.
"""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import attrs
import numpy as np
import torch

from fedra.attributes import cached_property
from fedra.compiler.config import Config
from fedra.compiler.graphs import BATCH_SIZE, SMALL_CONSTANT, ModelGraph, Place, Role, Weights
from fedra.compiler.quantization.schemes import Quantize
from fedra.compiler.torch import cleanup, nodes, products
from fedra.compiler.torch.nodes import Draft, call_of
from fedra.errors import TypeCheckError
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph import spelling
from fedra.graph.filters import Filter
from fedra.language import torch_leaves
from fedra.language.arguments import Arguments, name_of
from fedra.language.computation import Computation, TypedComputation
from fedra.types import StructType, Type, containers, torch_tensors

aten = torch.ops.aten

_ROLES = {
    **dict.fromkeys(["add", "cat", "mul", "sub", "mean", "adaptive_avg_pool2d"], Role.JOIN),
    **dict.fromkeys(["max_pool2d", "permute", "transpose"], Role.SAME_GRID),
    **dict.fromkeys(["squeeze", "unsqueeze", "view"], Role.SAME_GRID | Role.RESHAPE),
    **dict.fromkeys(["unsafe_view", nodes.OUTPUT], Role.SAME_GRID | Role.RESHAPE),
    **dict.fromkeys(["hardtanh", "relu", "relu6"], Role.RELU),
    "sym_size": Role.SHAPE,
}
# A batch's tensors are all in memory while they are measured. They have at most this many entries.
_MOST_ENTRIES = 2**26


@attrs.frozen(slots=False, eq=False)
class TorchGraph(ModelGraph):
    """The graph of an exported module.

    Attributes:
        result: A type with the structure of the module's result.
    """

    name: str
    parameter: Type
    result: Type
    nodes: Mapping[str, Node]
    _has_rounding: bool = False

    @cached_property
    def inputs(self) -> Sequence[str]:  # type: ignore[override]
        return nodes.ports(self.nodes, nodes.INPUT)

    @cached_property
    def outputs(self) -> Sequence[str]:  # type: ignore[override]
        return nodes.ports(self.nodes, nodes.OUTPUT)

    @property
    def batch_size(self) -> int:
        entries = sum(math.prod(call_of(node).shape) for node in self.nodes.values())
        return max(1, min(BATCH_SIZE, _MOST_ENTRIES * nodes.EXAMPLE_ROWS // entries))

    def readers(self, tensor: str) -> list[Node]:
        return list(self._readers.get(tensor, ()))

    def dtype_of(self, tensor: str) -> str:
        node = self.nodes[node_of(tensor)]
        return node.dtypes[node.outputs.index(tensor)]

    def role_of(self, node: Node) -> Role:
        return _ROLES.get(node.op, Role.NONE) if node.inputs else Role.NONE

    def factors_of(self, node: Node) -> tuple[int, ...]:
        is_product = products.channel_axis(node) is not None
        return (0, 1) if is_product and self._constant >= set(node.inputs[1:]) else ()

    def output_axes(self, node: Node, position: int, rank: int) -> tuple[int, ...]:
        return (products.channel_axis(node) or 0,)

    def constant_tensors(self) -> Set[str]:
        return self._constant

    def values_of(self, tensors: Iterable[str]) -> Mapping[str, np.ndarray]:
        wanted = list(tensors)
        values = map(torch_tensors.to_numpy, nodes.run(self.nodes, {}, wanted))
        return dict(zip(wanted, values, strict=True))

    def prepared(self, config: Config) -> Self:
        for filter_, transform in config.transforms:
            if not isinstance(transform, Quantize):
                raise TypeCheckError(
                    f"The transform {name_of(transform)} for {filter_} would replace nodes, which "
                    "works only in a TensorFlow graph. Make that change in the module itself."
                )
        for filter_ in (config.leave_alone, *(filter_ for filter_, _ in config.transforms)):
            spelling.check(filter_, self.name, self.nodes, "PyTorch", aten)
        graph = self
        for step in cleanup.STEPS if "cleanup" in config.stages else ():
            graph = attrs.evolve(graph, nodes=step(graph, config.leave_alone))
        return graph

    def simulated(
        self, weights: Sequence[Weights], places: Sequence[Place]
    ) -> tuple[Self, dict[str, str]]:
        draft = Draft(self.nodes)
        for each in weights:
            tensor = draft.constant(f"{each.node.name}/rounded_weights", torch.tensor(each.values))
            draft.set_input(each.node, each.position, tensor)
        latest: dict[str, str] = {}
        for place in places:
            tensor, name = place.tensor, f"{node_of(place.tensor)}/rounded"
            latest[tensor] = draft.apply(name, rounded, latest.get(tensor, tensor), place.grid)
            draft.redirect(tensor, latest[tensor], place.readers)
        return attrs.evolve(self, nodes=draft.finish(), has_rounding=bool(places)), latest

    def folded(self, leave_alone: Filter) -> Self:
        draft, fixed = Draft(self.nodes), set[str]()
        for node in self.nodes.values():
            if not self._constant.issuperset(node.outputs):
                for tensor in fixed.intersection(node.inputs):
                    self._fold(draft, tensor, node)
            elif fixed.issuperset(node.inputs) and not (node.inputs and leave_alone(node)):
                fixed.update(node.outputs)
        return attrs.evolve(self, nodes=draft.finish())

    def computation(self) -> Computation:
        fields = self.parameter.elements if isinstance(self.parameter, StructType) else ()
        is_spread = len(fields) > 1
        arguments = Arguments.of_fields(fields if is_spread else [(None, self.parameter)])
        leaf = self._traced(self.outputs, lambda found: containers.nest(self.result, iter(found)))
        return TypedComputation.of_definition(leaf.definition, arguments)

    def probe(self, tensors: Sequence[str]) -> Computation:
        return self._traced(tensors, tuple)

    def _fold(self, draft: Draft, tensor: str, reader: Node) -> None:
        sources = [self.nodes[name] for name in nodes.needed_by(self.nodes, [tensor])]
        stored = [call_of(node).args[0] for node in sources if node.op == nodes.CONSTANT]
        (value,) = nodes.run(self.nodes, {}, [tensor])
        if self.nodes[node_of(tensor)].op == nodes.CONSTANT or not torch.is_tensor(value):
            return
        if value.numel() <= max(SMALL_CONSTANT, sum(each.numel() for each in stored)):
            draft.redirect(tensor, draft.constant(f"{node_of(tensor)}/folded", value), [reader])

    def _traced(self, tensors: Sequence[str], arrange: Callable[[list[Any]], Any]) -> Computation:
        def model(batch: Any) -> Any:
            given = dict(zip(self.inputs, _tensors_in(batch), strict=True))
            return arrange(nodes.run(self.nodes, given, tensors))

        model.__name__, arguments = self.name, Arguments.of_parameter(self.parameter)
        closure = torch_leaves.trace_leaf(
            model, arguments, is_for_batches=True, has_rounding=self._has_rounding
        )
        return TypedComputation(closure, arguments, None)

    @cached_property
    def _readers(self) -> Mapping[str, list[Node]]:
        found = collections.defaultdict(list)
        for node in self.nodes.values():
            for tensor in dict.fromkeys(node.inputs):
                found[tensor].append(node)
        return found

    @cached_property
    def _constant(self) -> set[str]:
        found: set[str] = set()
        for node in self.nodes.values():
            if node.op not in (nodes.INPUT, nodes.OUTPUT) and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found


def rounded(x: torch.Tensor, grid: Any) -> torch.Tensor:
    return torch.round(torch.clamp(x, grid.low, grid.high) / grid.scale) * grid.scale


def _tensors_in(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    return [tensor for field in containers.elements_of(batch) for tensor in _tensors_in(field)]
