"""Works out the order in which a TFF graph keeps the tensors of a dataset's elements.

tf.data sorts the fields of a dict but not those of a namedtuple, and TFF does not save which one
was used. The dtypes and shapes that the graph's ops expect usually leave only one order. The driver
settles this once, when it loads the graph.
"""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from fedra.errors import FormatError
from fedra.formats.tensorflow import graph_defs, protos
from fedra.formats.tensorflow.graph_defs import BRANCHES, CALLS, LOOPS
from fedra.formats.tensorflow.nodes import node_of
from fedra.formats.tensorflow.protos import GraphDef, NodeDef
from fedra.types import SequenceType, StructType, Type

Order = tuple[int, ...]  # For each tensor in the graph, the atom of the type that it is.
Specs = Sequence[tf.TensorSpec]

_MAX_ORDERS = 256
_DATASETS_THAT_KEEP_ELEMENTS = (
    *("AssertCardinality", "Cache", "Concatenate", "Filter", "Finalize", "Model", "Options"),
    *("Prefetch", "Repeat", "Shard", "Shuffle", "Skip", "Take", "DatasetToSingleElement"),
)


class Layouts:
    """A converter of datasets between Fedra's order of tensors and that of one TFF graph."""

    def __init__(self, graph: GraphDef, field_order: str | None) -> None:
        self._graph = graph
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._field_order = field_order
        self._settled: dict[SequenceType, Order] = {}

    def for_graph(self, dataset: tf.Tensor, type_: SequenceType, fed: Iterable[str]) -> tf.Tensor:
        """Rearranges Fedra's dataset for the ops that read the tensors named in `fed`."""
        seen = (specs for name in fed for specs in self._expected(self._graph.node, node_of(name)))
        return _rearranged(dataset, graph_defs.element_specs(type_), self._order(type_, seen))

    def from_graph(self, dataset: tf.Tensor, type_: SequenceType, name: str) -> tf.Tensor:
        """Rearranges the graph's dataset called `name` into Fedra's order."""
        order = self._order(type_, self._produced(self._graph.node, name))
        specs = graph_defs.element_specs(type_)
        inverse = tuple(map(order.index, range(len(order))))
        return _rearranged(dataset, [specs[atom] for atom in order], inverse)

    def _order(self, type_: SequenceType, evidence: Iterable[Specs]) -> Order:
        """The first possible order that fits every spec that the graph's ops give as evidence."""
        specs, seen = graph_defs.element_specs(type_), list(evidence)
        if not seen and type_ in self._settled:  # Such as a parameter that is also a result.
            return self._settled[type_]
        orders = _orders(type_.element, sorts_first=self._field_order != "declared")
        fitting = [
            order
            for order in itertools.islice(orders, _MAX_ORDERS)
            if all(_fits([specs[atom] for atom in order], other) for other in seen)
        ]
        if not fitting:
            raise FormatError(
                f"A graph keeps {type_} in a form that Fedra cannot tell, as it does ragged and "
                "sparse tensors. Give the elements dense tensors only, and save it again."
            )
        if len(fitting) > 1 and self._field_order is None:
            warnings.warn(
                f"The graph does not show how it orders the fields of {type_}. Pass "
                'field_order="sorted" to load_tff if it was traced with dicts, as is assumed now, '
                'or "declared" if with namedtuples.',
                stacklevel=2,
            )
        self._settled[type_] = fitting[0]
        return fitting[0]

    def _expected(self, nodes: Sequence[NodeDef], source: str) -> Iterator[Specs]:
        """The element specs that each reader of a dataset expects, also inside called functions."""
        for node in nodes:
            edges = [node_of(edge) for edge in node.input if not edge.startswith("^")]
            if source not in edges:
                continue
            if node.op == "Identity":
                yield from self._expected(nodes, node.name)
            elif node.op in CALLS + LOOPS + BRANCHES:
                # A branch's first input chooses the function, and is not passed to it.
                position = edges.index(source) - (1 if node.op in BRANCHES else 0)
                for reference in protos.function_references(node):
                    function = self._functions[reference.name]
                    argument = function.signature.input_arg[position]
                    yield from self._expected(function.node_def, argument.name)
            elif node.op == "MakeIterator":
                yield from (
                    _output_specs(n) for n in nodes if n.name == edges[1] and _has_output_specs(n)
                )
            elif node.op.startswith(_DATASETS_THAT_KEEP_ELEMENTS):
                yield _output_specs(node)
            elif edges[0] == source and _has_output_specs(node):
                yield from self._read_by(node)

    def _read_by(self, node: NodeDef) -> Iterator[Specs]:
        """The element specs that an op which changes the elements expects of its input."""
        if "f" in node.attr:  # Its function takes a state, the element, and captured tensors.
            skipped, captured = (
                len(node.attr[name].list.type) if name in node.attr else 0
                for name in ("Tstate", "Targuments")
            )
            arguments = _argument_specs(self._function_of(node))
            yield arguments[skipped : len(arguments) - captured]
        elif "BatchDataset" in node.op:
            yield [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in _output_specs(node)]
        elif node.op == "UnbatchDataset":
            yield [tf.TensorSpec(None, spec.dtype) for spec in _output_specs(node)]

    def _produced(self, nodes: Sequence[NodeDef], edge: str) -> Iterator[Specs]:
        """The element specs that the op which makes a dataset declares, if it declares any."""
        for node in (node for node in nodes if node.name == node_of(edge)):
            if node.op == "Identity":
                yield from self._produced(nodes, node.input[0])
            elif node.op in CALLS:
                function = self._function_of(node)
                index = int(edge.rpartition(":")[2]) if ":" in edge else 0
                result = function.signature.output_arg[index]
                yield from self._produced(function.node_def, function.ret[result.name])
            elif "output_shapes" in node.attr and "Dataset" in node.op:
                yield _output_specs(node)

    def _function_of(self, node: NodeDef) -> Any:
        return self._functions[node.attr["f"].func.name]


def _orders(type_: Type, sorts_first: bool, start: int = 0) -> Iterator[Order]:
    """Each distinct order that the atoms can have, if each named struct is sorted or is not."""
    if not isinstance(type_, StructType):
        yield (start,)
        return
    declared = [index for index, child in enumerate(type_.children) if child.atoms]
    by_name = sorted(declared, key=lambda i: str(type_.names[i])) if type_.is_named else declared
    choices = [by_name, declared] if sorts_first else [declared, by_name]
    if by_name == declared:
        choices = [declared]
    for choice in choices:
        inner = (
            _orders(type_.children[i], sorts_first, start + type_.atom_range(i).start)
            for i in choice
        )
        for parts in itertools.product(*(itertools.islice(each, _MAX_ORDERS) for each in inner)):
            yield tuple(itertools.chain(*parts))


def _fits(specs: Specs, others: Specs) -> bool:
    return len(specs) == len(others) and all(map(tf.TensorSpec.is_compatible_with, specs, others))


def _has_output_specs(node: NodeDef) -> bool:
    return "output_types" in node.attr and "output_shapes" in node.attr


def _output_specs(node: NodeDef) -> Specs:
    # TensorDataset and TensorSliceDataset spell it with a T.
    types = node.attr["output_types" if "output_types" in node.attr else "Toutput_types"].list.type
    shapes = node.attr["output_shapes"].list.shape
    return [tf.TensorSpec(tf.TensorShape(s), t) for s, t in zip(shapes, types, strict=True)]


def _argument_specs(function: Any) -> Specs:
    specs = []
    for index, argument in enumerate(function.signature.input_arg):
        notes = function.arg_attr[index].attr if index in function.arg_attr else {}
        shapes = notes["_output_shapes"].list.shape if "_output_shapes" in notes else ()
        specs.append(tf.TensorSpec(tf.TensorShape(shapes[0] if shapes else None), argument.type))
    return specs


def _rearranged(variant: tf.Tensor, specs: Specs, order: Order) -> tf.Tensor:
    if list(order) == sorted(order):
        return variant
    pick = tf.autograph.experimental.do_not_convert(lambda *parts: tuple(parts[i] for i in order))
    dataset = tf.data.experimental.from_variant(variant, tuple(specs)).map(pick)
    return tf.data.experimental.to_variant(dataset)
