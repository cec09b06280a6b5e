"""Reads the payload of a TensorFlow leaf and prepares it to run, on the driver or on a worker.

The payload is a `GraphDef` with one input or output node, of a fixed name, for each atom of the
leaf's type: each tensor or sequence. A sequence is a dataset whose elements are flat tuples of
tensors. All outputs depend on the node `EFFECTS`, which depends on every op that has an effect.
"""

import collections
import functools
import re
import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources

import tensorflow as tf
from google.protobuf.message import DecodeError

from fedra.errors import FormatError
from fedra.formats.tensorflow import cudnn, protos, repairs
from fedra.formats.tensorflow.normalization import FUNCTION
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, function_references, nodes_in
from fedra.ir.leaf import Effect, Leaf
from fedra.types import SequenceType, TensorType, Type, dtypes
from fedra.types.relations import tensors_of

INPUT = "fedra_input_{}"
OUTPUT = "fedra_output_{}"
EFFECTS = "fedra_effects"

# TensorFlow's name for a resource that is made afresh each time, and freed with its last handle.
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")

# The second input of these ops names a file, or is empty for a cache in memory.
_CACHES = ("CacheDataset", "CacheDatasetV2")
_PARSERS = ("Const", "DeserializeSparse", "ParseTensor")


def parse(payload: bytes) -> GraphDef:
    try:
        return GraphDef.FromString(payload)
    except DecodeError:
        raise FormatError("A leaf is damaged: it is not a TensorFlow graph.") from None


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    graph = parse(payload)
    # Only functions with Fedra's own kind of name count. Any other could be mistaken for an op, or
    # an op for it.
    pattern = FUNCTION.format("[0-9a-f]+")
    functions = {name for name in protos.functions_in(graph) if re.fullmatch(pattern, name)}
    found = {}
    for nodes, empty in _scopes(graph):
        for node in nodes:
            is_in_memory = node.op in _CACHES and not empty.isdisjoint(node.input[1:2])
            if node.op not in functions and not is_in_memory and not cudnn.is_portable(node):
                found[node.op] = effect_of(node.op)
            if _outlives_the_call(node):
                found[f"{node.op} of a shared resource"] = Effect.EXTERNAL
            for reference in function_references(node):
                if reference.name not in functions:
                    found[reference.name] = Effect.EXTERNAL
    return {op: effect for op, effect in found.items() if effect}


def effect_of(op: str) -> Effect:
    """The effect of an op. An op that `tensorflow_ops.toml` does not list counts as external."""
    return _op_effects().get(op, Effect.EXTERNAL)


def runnable(leaf: Leaf) -> GraphDef:
    """The graph of a leaf as it is run: on no fixed device, and with its unsafe ops repaired."""
    graph = parse(leaf.payload)
    for node in nodes_in(graph):
        node.device = ""
    repairs.repair(graph)
    return graph


def inline(leaf: Leaf, inputs: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], tf.Operation]:
    """Adds a leaf to the current graph. Returns its outputs and the op that runs its effects."""
    results = leaf.type_signature.result.atoms
    effects, *outputs = tf.graph_util.import_graph_def(
        runnable(leaf),
        # The identity brings a tensor of an enclosing graph into this one.
        input_map={f"{INPUT.format(i)}:0": tf.identity(tensor) for i, tensor in enumerate(inputs)},
        return_elements=[EFFECTS, *(f"{OUTPUT.format(i)}:0" for i in range(len(results)))],
        name=re.sub(r"^[^A-Za-z0-9]+|[^A-Za-z0-9_]", "", leaf.name) or "leaf",
    )
    for output, type_ in zip(outputs, results, strict=True):
        if isinstance(type_, TensorType):
            output.set_shape(type_.shape)
    return outputs, effects


def spec_of(atom: Type, name: str | None = None) -> tf.TensorSpec:
    """The spec of the tensor that stands for an atom."""
    if isinstance(atom, TensorType):
        return tf.TensorSpec(atom.shape, tf.as_dtype(dtypes.storage_of(atom.dtype)), name)
    return tf.TensorSpec((), tf.variant, name)


def element_specs(sequence: SequenceType) -> tuple[tf.TensorSpec, ...]:
    return tuple(map(spec_of, tensors_of(sequence.element)))


def _scopes(graph: GraphDef) -> Iterator[tuple[Sequence[NodeDef], set[str]]]:
    """The nodes of the graph and of each function, with their tensors that are surely `""`."""
    yield graph.node, _empty_strings(graph.node)
    for function in graph.library.function:
        edges = {f"{name}:output:0" for name in _empty_strings(function.node_def)}
        yield function.node_def, edges - {arg.name for arg in function.signature.input_arg}


def _empty_strings(nodes: Sequence[NodeDef]) -> set[str]:
    """The names of the nodes that are certain to give an empty string."""
    empty = tf.make_tensor_proto("")
    found = {
        node.name
        for node in nodes
        if node.op == "Const"
        and "value" in node.attr
        and node.attr["value"].tensor == empty
        and re.fullmatch(r"[\w./-]+", node.name)
        and not node.name.startswith(INPUT.format(""))  # An argument would take its place.
    }
    uses = collections.Counter(node.name for node in nodes if node.name in found)
    return {name for name in found if uses[name] == 1}


def _outlives_the_call(node: NodeDef) -> bool:
    """Whether a node can reach a resource that persists between calls."""
    if node.op == "VarHandleOp":
        return "shared_name" not in node.attr or node.attr["shared_name"].s != ANONYMOUS
    # A constant or a parser could forge the handle of a named resource.
    opaque = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
    return node.op in _PARSERS and any(
        value.type in opaque or value.tensor.dtype in opaque
        for name, value in node.attr.items()
        if name != "Tserialized"  # That is the dtype of the input, not of the output.
    )


@functools.cache
def _op_effects() -> dict[str, Effect]:
    table = tomllib.loads(resources.files(__package__).joinpath("tensorflow_ops.toml").read_text())
    return {op: Effect[effect] for effect, ops in table.items() for op in ops.split()}
