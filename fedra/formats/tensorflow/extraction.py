"""Turns a traced TensorFlow function into a self-contained leaf payload, on the driver."""

import collections
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from fedra.errors import TypeCheckError
from fedra.formats.tensorflow import protos
from fedra.formats.tensorflow.graph_defs import ANONYMOUS, EFFECTS, INPUT, OUTPUT
from fedra.formats.tensorflow.nodes import node_of
from fedra.formats.tensorflow.normalization import normalize
from fedra.formats.tensorflow.protos import GraphDef, NodeDef

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# The names of the variables in which Keras's and TensorFlow's random generators keep their state.
KERAS_GENERATOR_STATE = "seed_generator_state"
_GENERATOR_STATES = (KERAS_GENERATOR_STATE, "StateVar")
_ANONYMOUS_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}


def extract(function: tf.types.experimental.ConcreteFunction, input_count: int) -> bytes:
    """The payload for a function, whose inputs must already be named as `INPUT` says."""
    traced = function.graph
    graph = traced.as_graph_def()
    _embed_captures(graph, traced)
    graph.node.add(name=EFFECTS, op="NoOp", input=[f"^{op.name}" for op in traced.control_outputs])
    roots = [EFFECTS, *map(INPUT.format, range(input_count))]
    for index, tensor in enumerate(traced.outputs):
        roots.append(OUTPUT.format(index))
        edges = [tensor.name, f"^{EFFECTS}"]
        graph.node.append(protos.identity(roots[-1], edges, tensor.dtype.as_datatype_enum))
    for node in protos.nodes_in(graph):
        make_anonymous(node)
    graph = normalize(graph, roots)
    if any(node.op in PYTHON_OPS for node in protos.nodes_in(graph)):
        raise TypeCheckError(
            "A leaf cannot call back into Python, as tf.py_function, tf.numpy_function and "
            "Dataset.from_generator do. Use TensorFlow ops, or do that work before the call."
        )
    payload: bytes = graph.SerializeToString(deterministic=True)
    return payload


def make_anonymous(node: NodeDef) -> None:
    """Makes a variable or table private to one call, so that no other call can reach it by name."""
    if node.op == "VarHandleOp":
        node.attr["shared_name"].s = ANONYMOUS
        node.attr["container"].s = b""
    elif node.op in _ANONYMOUS_TABLES:
        node.op = _ANONYMOUS_TABLES[node.op]
        for name in ("container", "shared_name", "use_node_name_sharing"):
            node.attr.pop(name, None)


def random_state(shape: Sequence[int]) -> tf.Tensor:
    """A state for a random generator, which is drawn anew each time that the graph runs."""
    low, high = (tf.constant(end, tf.int64) for end in (tf.int64.min, tf.int64.max))
    return tf.raw_ops.RandomUniformInt(shape=list(shape), minval=low, maxval=high)


def _embed_captures(graph: GraphDef, traced: tf.Graph) -> None:
    """Replaces each outside tensor, variable and table by nodes that hold its present value.

    A random generator gets a new state on each call instead, or its draws would never change.
    """
    variables = {id(variable.handle): variable for variable in traced.variables}
    consumers = collections.defaultdict(list)
    for node in graph.node:
        for edge in node.input:
            consumers[node_of(edge)].append(node)
    placeholders = {node.name: node for node in graph.node if node.op == "Placeholder"}
    fresh_states: dict[bytes, NodeDef] = {}
    for captured, inner in traced.captures:
        if (placeholder := placeholders.get(inner.op.name)) is None:
            continue  # TensorFlow has made a constant of it already.
        if tf.is_symbolic_tensor(captured) or captured.dtype == tf.variant:
            raise TypeCheckError(
                "A leaf cannot use a dataset, or another graph's tensor, from outside itself. "
                "Make it inside the leaf, or pass it as an argument."
            )
        readers = consumers[placeholder.name]
        variable = variables.get(id(captured))
        if captured.dtype != tf.resource:
            build = _constant(captured)
        elif variable is None:
            build = _table(captured, graph)
        elif all(reader.op == "ReadVariableOp" for reader in readers):
            build = _constant(variable.read_value())
            for reader in readers:
                reader.op = "Identity"
                reader.attr.clear()
                reader.attr["T"].type = variable.dtype.as_datatype_enum
        elif variable.dtype == tf.int64 and any(n in variable.name for n in _GENERATOR_STATES):
            # Generators with equal states share one new state, so they stay in step. Two layers
            # that flip an image and its mask rely on that.
            state = variable.numpy().tobytes()
            if state not in fresh_states:
                fresh_states[state] = graph.node.add(name=f"{placeholder.name}/fresh")
                _replace(
                    fresh_states[state], functools.partial(random_state, variable.shape), graph
                )
            build = _variable(variable, _output_of(fresh_states[state]))
        else:
            build = _variable(variable, _constant(variable.read_value()))
        _replace(placeholder, build, graph)


def _replace(placeholder: NodeDef, build: Callable[[], tf.Tensor], graph: GraphDef) -> None:
    """Adds the ops that `build` creates to the graph, and puts their result in the placeholder."""
    with tf.Graph().as_default() as scratch, scratch.name_scope(f"{placeholder.name}/captured"):
        result = build()
    graph.node.extend(node for node in scratch.as_graph_def().node if node.op != "Placeholder")
    dtype = result.dtype.as_datatype_enum
    placeholder.CopyFrom(protos.identity(placeholder.name, [result.name], dtype))


def _constant(tensor: tf.Tensor) -> Callable[[], tf.Tensor]:
    value = tensor.numpy()
    return lambda: tf.constant(value, tensor.dtype)


def _output_of(source: NodeDef) -> Callable[[], tf.Tensor]:
    """A builder that refers to a node of the leaf's graph, through a placeholder of that name."""

    def build() -> tf.Tensor:
        with tf.compat.v1.get_default_graph().name_scope(None):
            return tf.compat.v1.placeholder(source.attr["T"].type, name=source.name)

    return build


def _variable(variable: tf.Variable, initial: Callable[[], tf.Tensor]) -> Callable[[], tf.Tensor]:
    def build() -> tf.Tensor:
        handle = tf.raw_ops.VarHandleOp(dtype=variable.dtype, shape=variable.shape)
        return _after(tf.raw_ops.AssignVariableOp(resource=handle, value=initial()), handle)

    return build


def _table(handle: tf.Tensor, graph: GraphDef) -> Callable[[], tf.Tensor]:
    key, value, is_filled = _probe_table(handle, graph)
    if not is_filled:  # It was made inside the leaf, which fills it.
        return lambda: tf.raw_ops.AnonymousHashTable(key_dtype=key, value_dtype=value)
    exported = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value)
    order = exported.keys.numpy().argsort()  # A hash table's own order differs between processes.
    keys, values = (_constant(tf.gather(tensor, order)) for tensor in exported)
    is_mutated = any(
        n.op in ("LookupTableInsertV2", "LookupTableRemoveV2") for n in protos.nodes_in(graph)
    )
    create = tf.raw_ops.AnonymousMutableHashTable if is_mutated else tf.raw_ops.AnonymousHashTable

    def build() -> tf.Tensor:
        table = create(key_dtype=key, value_dtype=value)
        return _after(
            tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys(), values=values()), table
        )

    return build


def _probe_table(handle: tf.Tensor, graph: GraphDef) -> tuple[tf.DType, tf.DType, bool]:
    """A table's key dtype and value dtype, and whether it has been initialized.

    A handle does not reveal the dtypes, so this tries each pair that the graph's lookups use.
    """
    candidates = {
        (tf.as_dtype(node.attr["Tin"].type), tf.as_dtype(node.attr["Tout"].type))
        for node in protos.nodes_in(graph)
        if node.op.startswith("LookupTable") and "Tin" in node.attr and "Tout" in node.attr
    }
    for key, value in candidates:
        try:
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], key), default_value=tf.zeros([], value)
            )
        except tf.errors.FailedPreconditionError:
            return key, value, False
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            continue
        return key, value, True
    raise TypeCheckError(
        "The leaf uses a resource from outside itself that is neither a variable nor a lookup "
        "table of scalars. Create it inside the leaf."
    )


def _after(op: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([op]):
        return tf.identity(tensor)
