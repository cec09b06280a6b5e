"""Turns a TFF graph into a TensorFlow leaf, on the driver.

TFF's bindings say which of the graph's tensors are its parameter and its result. TFF runs a graph
twice in a fresh session: first the initializer, and then the results. So the graph is imported once
for each of those, and both copies share one set of resources that last for the call.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from fedra.compat.saved import dataset_layouts, messages, seeded_draws
from fedra.compat.saved.messages import damaged
from fedra.errors import FormatError
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.formats.tensorflow import extraction, graph_defs, protos
from fedra.formats.tensorflow.graph_defs import ANONYMOUS, EFFECTS, INPUT, OUTPUT
from fedra.formats.tensorflow.nodes import node_of, tensor_named
from fedra.formats.tensorflow.normalization import normalize
from fedra.formats.tensorflow.protos import GraphDef, NodeDef
from fedra.ir.leaf import Leaf
from fedra.ordering import breadth_first
from fedra.serialization import tff_pb2 as pb
from fedra.types import FunctionType, SequenceType, Type

_ITERATORS = ("IteratorV2", "OneShotIterator")

Binding: TypeAlias = pb.Graph.Binding
Feeds = dict[str, tf.Tensor]


def leaf_of(message: pb.Graph, signature: FunctionType, field_order: str | None) -> Leaf:
    saved = messages.parse(GraphDef, messages.unpack(message.graph, "tensorflow.GraphDef"))
    # Otherwise TensorFlow logs a warning each time that it imports the leaf.
    saved.versions.producer = tf.version.GRAPH_DEF_VERSION
    try:
        seeded_draws.restart(saved)
        with tf.Graph().as_default() as graph:
            roots = _Importer(saved, field_order).build(message, signature)
        normal = normalize(graph.as_graph_def(), roots)
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
        raise FormatError(
            f"TensorFlow {tf.__version__} cannot import the graph of a leaf of {signature}. "
            "It is damaged, or has an op from a library that you must import first.",
            detail=str(error).strip().partition("\n")[0][:400],
        ) from None
    for node in protos.nodes_in(normal):
        _require_portable(node)
    payload = normal.SerializeToString(deterministic=True)
    return Leaf("tff_graph", signature, TENSORFLOW_FORMAT, payload)


class _Importer:
    """The builder of a leaf's graph from one saved graph."""

    def __init__(self, saved: GraphDef, field_order: str | None) -> None:
        self._saved = saved
        self._nodes = {node.name: node for node in saved.node}
        self._layouts = dataset_layouts.Layouts(saved, field_order)

    def build(self, message: pb.Graph, signature: FunctionType) -> list[str]:
        """Adds the leaf to the graph being built, and gives the names of its inputs and outputs."""
        parameters = _bindings_and_atoms(message.parameter, signature.parameter)
        inputs = []
        feeds: Feeds = {}
        for index, (binding, atom) in enumerate(parameters):
            spec = graph_defs.spec_of(atom)
            inputs.append(tf.compat.v1.placeholder(spec.dtype, spec.shape, INPUT.format(index)))
            feeds |= self._feeds(binding, atom, inputs[-1])
        if node_of(message.session_token) in self._nodes:
            token = tf.random.uniform([], maxval=tf.int64.max, dtype=tf.int64)
            feeds[message.session_token] = tf.as_string(token)
        resources = self._resources(feeds)
        done = []
        if initializer := node_of(message.initializer):
            ordered = self._with_variables_set_first(initializer)
            done = _import(ordered, feeds | resources, [initializer], "initializer")
        with tf.control_dependencies(done):
            feeds |= {name: tf.identity(handle) for name, handle in resources.items()}
        results = _bindings_and_atoms(message.result, signature.result)
        names = [self._name_of_result(binding) for binding, _ in results]
        fetched = _import(self._saved, feeds, [tensor_named(name) for name in names], "body")
        outputs = [
            self._result(binding, atom, name, tensor)
            for (binding, atom), name, tensor in zip(results, names, fetched, strict=True)
        ]
        with tf.control_dependencies([*done, *outputs]):
            effects = tf.no_op(EFFECTS)
        with tf.control_dependencies([effects]):
            named = [tf.identity(output, OUTPUT.format(i)) for i, output in enumerate(outputs)]
        return [EFFECTS, *(tensor.op.name for tensor in inputs + named)]

    def _with_variables_set_first(self, initializer: str) -> GraphDef:
        """A copy of the graph in which each use of a variable waits for it to be initialized.

        One variable may start from another's value, and TFF leaves the order of the two to chance.
        """

        def grouped_by(name: str) -> list[str]:
            node = self._nodes[name]
            return sorted(map(node_of, node.input)) if node.op == "NoOp" else []

        steps = {name: self._nodes[name] for name in breadth_first([initializer], grouped_by)}
        setters = {n.input[0]: n.name for n in steps.values() if n.op == "AssignVariableOp"}
        graph = _copy(self._saved)
        for node in graph.node:
            if node.op != "VarIsInitializedOp" and node.name not in steps:
                node.input.extend([f"^{setters[edge]}" for edge in node.input if edge in setters])
        return graph

    def _feeds(self, binding: Binding, atom: Type, tensor: tf.Tensor) -> Feeds:
        """The tensors of the saved graph to replace, so that it reads one of the leaf's inputs."""
        if not isinstance(atom, SequenceType):
            return {binding.tensor.text: tf.identity(tensor)}
        text = binding.sequence.serialized
        readers = [
            node.name
            for node in self._saved.node
            if node.op == "DatasetFromGraph" and tensor_named(node.input[0]) == tensor_named(text)
        ]
        variants = readers if text else [binding.sequence.variant]
        dataset = tf.identity(self._layouts.for_graph(tensor, atom, variants))
        feeds = dict.fromkeys(map(tensor_named, variants), dataset)
        # A worker refuses the op that serializes, so readers get the dataset itself.
        return feeds | ({text: tf.raw_ops.DatasetToGraphV2(input_dataset=dataset)} if text else {})

    def _name_of_result(self, binding: Binding) -> str:
        """The tensor to fetch. For a serialized dataset, that is the dataset before serializing."""
        name = binding.sequence.serialized
        if not name:
            return binding.tensor.text or binding.sequence.variant
        node = self._nodes[node_of(name)]
        for _ in self._nodes:  # A damaged graph may have a cycle.
            if node.op != "Identity":
                break
            node = self._nodes[node_of(node.input[0])]
        return str(node.input[0]) if node.op.startswith("DatasetToGraph") else name

    def _result(self, binding: Binding, atom: Type, name: str, tensor: tf.Tensor) -> tf.Tensor:
        if binding.sequence.serialized and tensor.dtype == tf.string:
            tensor = tf.raw_ops.DatasetFromGraph(graph_def=tensor)
        if not graph_defs.spec_of(atom).is_compatible_with(tensor):
            raise damaged(f"a graph gives {tensor.dtype.name}{tensor.shape} for {atom}")
        if isinstance(atom, SequenceType):
            return self._layouts.from_graph(tensor, atom, name)
        return tensor

    def _resources(self, feeds: Feeds) -> Feeds:
        """A handle, made anew in each call, for each variable, table and iterator."""
        users = collections.Counter(filter(None, map(_shared_name, protos.nodes_in(self._saved))))
        for function in self._saved.library.function:
            for node in function.node_def:
                if users[_shared_name(node)] <= 1:
                    extraction.make_anonymous(node)
        anonymous = _copy(self._saved)
        first_with: dict[object, str] = {}
        origins = {}
        for node in anonymous.node:
            identity = _shared_name(node) or node.name
            if "shared_name" in node.attr and _make_anonymous(node):
                origins[node.name] = first_with.setdefault(identity, node.name)
        wanted = [f"{name}:0" for name in origins.values()]
        tensors = _import(anonymous, feeds, wanted, "resources") if wanted else []
        return {
            f"{name}:0": self._started(self._nodes[name], tensor)
            for name, tensor in zip(origins, tensors, strict=True)
        }

    def _started(self, node: NodeDef, handle: tf.Tensor) -> tf.Tensor:
        """The handle of a resource, after filling it if it was a one-shot iterator.

        Such an iterator fills itself on first use, but the anonymous one in its place does not.
        """
        if node.op != "OneShotIterator":
            return handle
        factory = GraphDef(library=self._saved.library, versions=self._saved.versions)
        factory.node.add(name="dataset", op=node.attr["dataset_factory"].func.name)
        (dataset,) = _import(factory, {}, ["dataset:0"], "factory")
        with tf.control_dependencies([tf.raw_ops.MakeIterator(dataset=dataset, iterator=handle)]):
            return tf.identity(handle)


def _import(graph: GraphDef, feeds: Feeds, wanted: Sequence[str], scope: str) -> list[Any]:
    # What waited for a node that is fed must wait for the feed instead.
    waits = {f"^{node_of(name)}": tensor for name, tensor in feeds.items()}
    return list(tf.graph_util.import_graph_def(graph, feeds | waits, wanted, scope) or ())


def _bindings_and_atoms(data: bytes, type_: Type | None) -> list[tuple[Binding, Type]]:
    bindings: Iterator[Binding] = messages.bindings_of(Binding, data, type_)
    return list(zip(bindings, type_.atoms if type_ else (), strict=True))


def _shared_name(node: NodeDef) -> bytes:
    name: bytes = node.attr["shared_name"].s if "shared_name" in node.attr else b""
    return b"" if name == ANONYMOUS else name


def _make_anonymous(node: NodeDef) -> bool:
    """Makes a node's resource a fresh one in each call. Returns whether that was possible."""
    original = node.op
    if original in _ITERATORS:
        node.op = "AnonymousIteratorV3"
        for name in ("container", "dataset_factory", "shared_name"):
            node.attr.pop(name, None)
    extraction.make_anonymous(node)
    return bool(node.op == "VarHandleOp" or node.op != original)


def _copy(graph: GraphDef) -> GraphDef:
    return GraphDef(node=graph.node, library=graph.library, versions=graph.versions)


def _require_portable(node: NodeDef) -> None:
    if node.op in extraction.PYTHON_OPS:
        raise FormatError(
            f"A leaf has the op {node.op}, which calls Python code that was not saved. "
            "Write that step with TensorFlow ops, and save it again."
        )
    if "shared_name" in node.attr and node.attr["shared_name"].s != ANONYMOUS:
        raise FormatError(
            f"A leaf has the op {node.op}, whose state Fedra cannot start afresh for each call. "
            "Use tf.Variable, tf.lookup or tf.data for that, and save it again."
        )
