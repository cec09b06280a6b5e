"""`Graph`, the public view of the ops in a TensorFlow leaf. It is used on the driver.

The modules that import TensorFlow are imported only when a graph is first read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs

from fedra import ordering
from fedra.attributes import cached_property
from fedra.errors import TypeCheckError
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph import dot
from fedra.graph.filters import Filter, require_filter
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, Type

if TYPE_CHECKING:
    from fedra.graph.structure import OpGraph

Nodes = str | Node | Filter | Iterable[str | Node]
Tensors = Nodes | Mapping[str, str | Node]

_DIRECTIONS = ("inputs", "outputs", "both")


@attrs.frozen(slots=False, eq=False, repr=False)
class Graph:
    """An immutable view of the ops of a `tf_computation`, or of a model from `from_model`.

    Calls of other functions are inlined. A loop or a branch is one node. Wherever a method takes
    nodes, you can pass a node, a name, a list of those, or a filter. `graph[name]` is a node, and
    `len`, `in` and iteration apply to `nodes`.
    """

    _computation: Any

    def __attrs_post_init__(self) -> None:
        tensorflow_leaf(self._computation)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes in execution order, so each comes after all that it reads or waits for."""
        return tuple(self._ops.nodes.values())

    @property
    def inputs(self) -> tuple[Node, ...]:
        """A node for each tensor or sequence in the parameter."""
        return tuple(map(self.__getitem__, self._ops.inputs))

    @property
    def outputs(self) -> tuple[Node, ...]:
        """A node for each tensor or sequence in the result."""
        return tuple(map(self.__getitem__, self._ops.outputs))

    def __getitem__(self, name: str | Node) -> Node:
        """The node that has this name, or that produces the tensor with this name."""
        return self._ops.node(node_of(_name_of(name)))

    def __contains__(self, node: str | Node) -> bool:
        return node_of(_name_of(node)) in self._ops.nodes

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __repr__(self) -> str:
        return f"<graph of {self._ops.leaf.name}: {len(self):,} nodes>"

    def select(self, filter: Filter) -> tuple[Node, ...]:
        """The nodes that match, in execution order."""
        require_filter(filter, "What select takes")
        return tuple(node for node in self.nodes if filter(node))

    def consumers(self, node: str | Node, *, control: bool = True) -> tuple[Node, ...]:
        """The nodes that read a node's outputs or, with `control`, wait for it."""
        name = self[node].name
        found = (self._ops.nodes[consumer] for consumer in self._ops.consumers[name])
        return tuple(other for other in found if control or name in map(node_of, other.inputs))

    def type_of(self, tensor: str | Node) -> Type:
        """A tensor's type, with the shape that TensorFlow infers. A node means its first output."""
        return self._ops.type_of(self._ops.tensor(_name_of(tensor)))

    def search(
        self,
        start: Nodes,
        *,
        towards: Literal["inputs", "outputs", "both"] = "inputs",
        where: Filter | None = None,
        through: Filter | None = None,
        control: bool = True,
    ) -> tuple[Node, ...]:
        """Searches breadth first, and returns the start nodes and then the others, nearest first.

        Args:
            start: The nodes to start from.
            towards: Which way to follow edges. With "both", a path may change direction.
            where: A filter for the nodes to return.
            through: A filter for the nodes to continue from, besides the start. The search then
                finds the first nodes that do not match, and nothing beyond them.
            control: Whether to follow control edges as well as data edges.
        """
        from fedra.graph.structure import sources_of

        if towards not in _DIRECTIONS:
            raise ValueError(f"towards must be one of {', '.join(_DIRECTIONS)}, not {towards!r}.")
        for name, given in (("where", where), ("through", through)):
            if given is not None:
                require_filter(given, name)
        nodes = self._ops.nodes
        starts = dict.fromkeys(self[name].name for name in self._names(start))

        def neighbours(name: str) -> Iterator[str]:
            if through is None or name in starts or through(nodes[name]):
                if towards != "outputs":
                    yield from sources_of(nodes[name], control)
                if towards != "inputs":
                    yield from readers[name]

        readers = self._ops.consumers if control else self._readers
        found = (nodes[name] for name in ordering.breadth_first(starts, neighbours))
        return tuple(node for node in found if where is None or where(node))

    def prune(
        self, outputs: Tensors | None = None, *, inputs: Tensors | None = None, keep: Nodes = ()
    ) -> Any:
        """A new computation of only the nodes that lie between some tensors.

        A tensor is named as in `"Split:1"`, and a node stands for its first output.

        Args:
            outputs: The tensors to return. One tensor gives a tensor, a list or a filter gives a
                tuple, and a mapping from field to tensor gives a dict. By default, they are the
                original's results.
            inputs: The tensors that become arguments, in the same forms. By default, they are the
                original's arguments.
            keep: Nodes that must run though no output needs them, such as assertions.
        """
        from fedra.graph import pruning
        from fedra.graph.structure import OpGraph

        ops = self._ops
        parameter, result = ops.leaf.type_signature.parameter, ops.leaf.type_signature.result
        names, fed, fetched = None, ops.inputs, ops.outputs
        if inputs is not None:
            names, fed = self._fields(inputs)
            if len(set(fed)) < len(fed):
                raise TypeCheckError("A tensor is among the inputs twice. Name each once.")
            types = list(map(ops.type_of, fed))
            struct = StructType(zip(names, types, strict=True))
            if not fed:
                parameter = None
            elif len(fed) == 1:
                parameter = types[0]
            else:
                parameter = struct
        if outputs is not None:
            fields, fetched = self._fields(outputs)
            if isinstance(outputs, Filter) and not fetched:
                raise TypeCheckError(f"No node with an output matches {outputs}.")
            result = StructType(zip(fields, map(ops.type_of, fetched), strict=True))
            if isinstance(outputs, str | Node):
                result = result.children[0]
        kept = [self[name].name for name in self._names(keep)]
        leaf = pruning.cut(ops, fed, fetched, kept, signature=FunctionType(parameter, result))
        if inputs is not None:
            # The value of a tensor that is now an argument may have fixed a shape.
            result = OpGraph(leaf).inferred_result()
            leaf = attrs.evolve(leaf, type_signature=FunctionType(parameter, result))
        return self._computation._derived(leaf, names)

    def to_dot(self, backends: Mapping[str, str] | None = None) -> str:
        """A drawing for Graphviz, in which control edges are dashed.

        Args:
            backends: The backend of each node, by name, to colour it by. `fd.compiler.partition`
                works that out.
        """
        return dot.to_dot(self._ops.leaf.name, self.nodes, backends or {})

    @cached_property
    def _ops(self) -> OpGraph:
        from fedra.graph.structure import OpGraph

        return OpGraph(tensorflow_leaf(self._computation))

    @cached_property
    def _readers(self) -> dict[str, list[str]]:
        return ordering.reversed_edges({n.name: list(map(node_of, n.inputs)) for n in self.nodes})

    def _names(self, given: Nodes) -> list[str]:
        if isinstance(given, Filter):
            return [node.name for node in self.select(given)]
        return list(map(_name_of, [given] if isinstance(given, str | Node) else given))

    def _fields(self, given: Tensors) -> tuple[Sequence[str | None], tuple[str, ...]]:
        if isinstance(given, Filter):
            given = [node for node in self.select(given) if node.outputs]
        names = self._names(given.values() if isinstance(given, Mapping) else given)
        fields = tuple(given) if isinstance(given, Mapping) else (None,) * len(names)
        return fields, tuple(map(self._ops.tensor, names))


def tensorflow_leaf(computation: Any) -> Leaf:
    """The leaf of a computation. Raises an error unless that is one TensorFlow graph."""
    if not hasattr(computation, "_derived"):
        raise TypeCheckError(
            f"Expected a computation, but got a {type(computation).__name__}. "
            "Make one with fd.tf_computation or fd.from_model."
        )
    leaf = computation.definition
    if not isinstance(leaf, Leaf):
        raise TypeCheckError(
            f"{leaf.name} is a federated computation, which has no single op graph. "
            "Pass one of the tf_computations that it calls."
        )
    if leaf.format != TENSORFLOW_FORMAT:
        raise TypeCheckError(
            f"{leaf.name} is a {leaf.format}, and this needs a TensorFlow graph. "
            "Pass a tf_computation, a Keras model or a SavedModel."
        )
    return leaf


def _name_of(node: str | Node) -> str:
    if not isinstance(node, str | Node):
        raise TypeError(f"Expected a node or its name, but got {node!r:.80}.")
    return node if isinstance(node, str) else node.name
