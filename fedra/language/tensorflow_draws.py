"""Makes the random ops in a step, such as one of training, depend only on the step's seed.

Ops such as `tf.random.normal` take no seed tensor, and may sit deep in loops, branches and
functions that were traced long ago. So the driver traces the step as it is, and then rewrites its
graph. Each random op is replaced by its stateless equivalent, and each function that contains one
gets a random key, an `int32[2]`, as an extra argument.
"""

import collections
import itertools
import warnings
from collections.abc import MutableSequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra.data.seeds import to_seed
from fedra.formats.tensorflow import graph_defs, protos
from fedra.formats.tensorflow.graph_defs import BRANCHES, CALLS, INPUT, LOOPS
from fedra.formats.tensorflow.nodes import node_of
from fedra.formats.tensorflow.normalization import normalize
from fedra.formats.tensorflow.op_definitions import attributes_of
from fedra.formats.tensorflow.protos import GraphDef, NodeDef
from fedra.ir.leaf import Effect, Leaf
from fedra.language.computation import Computation

_KEY = "fedra_key"
_INT32, _INT64 = tf.int32.as_datatype_enum, tf.int64.as_datatype_enum


@attrs.frozen
class _StatelessOp:
    """The stateless op that replaces a random op.

    Attributes:
        seed_position: The position of the seed among its inputs.
        attributes: For each of its attributes, the attribute of the random op to copy.
    """

    op: str
    seed_position: int
    attributes: dict[str, str]


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_STATELESS_OPS = {
    "RandomUniform": _StatelessOp("StatelessRandomUniform", 1, _same("dtype", "T")),
    "RandomStandardNormal": _StatelessOp("StatelessRandomNormal", 1, _same("dtype", "T")),
    "TruncatedNormal": _StatelessOp("StatelessTruncatedNormal", 1, _same("dtype", "T")),
    "RandomUniformInt": _StatelessOp("StatelessRandomUniformInt", 1, {"dtype": "Tout", "T": "T"}),
    "Multinomial": _StatelessOp("StatelessMultinomial", 2, _same("T", "output_dtype")),
    "RandomShuffle": _StatelessOp("StatelessShuffle", 1, _same("T")),
    "RandomGamma": _StatelessOp("StatelessRandomGammaV2", 1, {"dtype": "T", "T": "S"}),
    "RandomPoissonV2": _StatelessOp(
        "StatelessRandomPoisson", 1, {"Rtype": "R", "dtype": "dtype", "T": "S"}
    ),
    "ParameterizedTruncatedNormal": _StatelessOp(
        "StatelessParameterizedTruncatedNormal", 1, {"dtype": "dtype", "S": "T"}
    ),
    "SampleDistortedBoundingBoxV2": _StatelessOp(
        "StatelessSampleDistortedBoundingBox",
        3,
        _same(
            "T",
            "aspect_ratio_range",
            "area_range",
            "max_attempts",
            "use_image_if_no_bounding_boxes",
        ),
    ),
}
# The op with which a `tf.random.Generator` reads its state.
_GENERATOR_READ = "RngReadAndSkip"


def uses_its_seed(step: Computation) -> bool:
    """Whether a `seeded_step`, specialized to its types, makes any random draw."""
    assert isinstance(step.definition, Leaf)
    graph = graph_defs.parse(step.definition.payload)
    return any(node_of(edge) == INPUT.format(0) for node in graph.node for edge in node.input)


def seed_of_batch(seed: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """A batch's own seed, for the ops that take a seed tensor.

    Only the first entry changes, so that a generator can count its draws in the second.
    """
    return seed + tf.stack([tf.cast(number, tf.int64), 0])


def with_seeded_draws(payload: bytes) -> bytes:
    """A graph whose random draws depend only on its first two inputs."""
    graph = graph_defs.parse(payload)
    rewriter = _Rewriter(graph)
    drawing = [node for node in graph.node if rewriter.draws(node)]
    if not drawing:
        return payload
    roots = [node.name for node in graph.node]
    body = _Body(graph.node, is_function=False)
    seed = body.add("Cast", INPUT.format(0), SrcT=_INT64, DstT=_INT32, output="y")
    stride = body.add("Mul", INPUT.format(1), body.constant(rewriter.new_salt()), T=_INT32)
    rewriter.rewrite(body, drawing, body.add("AddV2", seed, stride, T=_INT32))
    rewritten: bytes = normalize(graph, roots).SerializeToString(deterministic=True)
    return rewritten


class _Body:
    """The nodes of a graph or of a function, to which new nodes can be added.

    A graph and a function name their tensors in different ways.
    """

    def __init__(self, nodes: MutableSequence[NodeDef], *, is_function: bool) -> None:
        self._nodes, self._is_function = nodes, is_function

    def add(self, op: str, *inputs: str, output: str = "z", **dtypes: int) -> str:
        """Adds a node with these dtype attributes, and gives the name of its output tensor."""
        node = NodeDef(name=f"{_KEY}_{len(self._nodes)}", op=op, input=inputs)
        for name, dtype in dtypes.items():
            node.attr[name].type = dtype
        self._nodes.append(node)
        return f"{node.name}:{output}:0" if self._is_function else node.name

    def constant(self, value: np.ndarray) -> str:
        tensor = tf.make_tensor_proto(value)
        name = self.add("Const", output="output", dtype=tensor.dtype)
        self._nodes[-1].attr["value"].tensor.CopyFrom(tensor)
        return name

    def salted(self, key: str, salt: np.ndarray) -> str:
        return self.add("AddV2", key, self.constant(salt), T=_INT32)

    def philox_inputs(self, key: str) -> list[str]:
        """The key, counter and algorithm that newer stateless ops take in the place of a seed."""
        first = self.add("StatelessRandomGetKeyCounter", key, output="key", Tseed=_INT32)
        second = f"{node_of(first)}:counter:0" if self._is_function else f"{first}:1"
        return [first, second, self.constant(np.array(tf.random.Algorithm.PHILOX.value, np.int32))]

    def rename_output(self, node: NodeDef, old: str, new: str) -> None:
        """Updates the readers of an output. In a function, they refer to it by its name."""
        before, after = f"{node.name}:{old}:0", f"{node.name}:{new}:0"
        for reader in self._nodes:
            reader.input[:] = [after if edge == before else edge for edge in reader.input]

    def followed_by_shape(self, shape: str, dtype: int, tensor: str, tensor_dtype: int) -> str:
        """Adds nodes that append the shape of `tensor` to `shape`."""
        own = self.add("Shape", tensor, output="output", T=tensor_dtype, out_type=dtype)
        axis = self.constant(np.array(0, np.int32))
        joined = self.add("ConcatV2", shape, own, axis, output="output", T=dtype, Tidx=_INT32)
        self._nodes[-1].attr["N"].i = 2
        return joined


class _Rewriter:
    """The pass that makes one graph's random ops stateless.

    Each random op, each call and each iteration of a loop adds its own salt to the key, so that
    they all draw different numbers.
    """

    def __init__(self, graph: GraphDef) -> None:
        self._library = graph.library.function
        self._functions = {function.signature.name: function for function in self._library}
        self._drawing: dict[str, bool] = {}
        self._count = itertools.count()

    def new_salt(self) -> np.ndarray:
        return (np.array([to_seed(next(self._count))], np.uint64).view(np.int32)) | 1

    def draws(self, node: NodeDef) -> bool:
        """Whether the node, or a function that it calls, has a random op that can be seeded."""
        names = [reference.name for reference in protos.function_references(node)]
        for name in set(names) & self._functions.keys() - self._drawing.keys():
            # Every node is visited, so that each op that cannot be seeded gets its warning.
            found = [self.draws(inner) for inner in self._functions[name].node_def]
            self._drawing[name] = any(found)
        calls_a_draw = any(map(self._drawing.get, names))
        if node.op in (*CALLS, *BRANCHES, *LOOPS):
            return calls_a_draw
        if node.op in (*_STATELESS_OPS, _GENERATOR_READ):
            return True
        if calls_a_draw or graph_defs.effect_of(node.op) is Effect.RANDOM:
            warnings.warn(
                f"The model draws at random in the op {node.op}, which cannot be given a seed. "
                "Runs with the same seed will differ.",
                stacklevel=1,
            )
        return False

    def rewrite(self, body: _Body, nodes: list[NodeDef], key: str) -> None:
        # As in TensorFlow, ops that were given the same seed draw the same numbers.
        salts = collections.defaultdict[Any, np.ndarray](self.new_salt)
        for node in filter(self.draws, nodes):
            settings = attributes_of(node) if node.op in _STATELESS_OPS else {}
            given = settings.get("seed", 0), settings.get("seed2", 0)
            own = body.salted(key, salts[given if any(given) else node.name])
            if node.op in _STATELESS_OPS:
                _make_stateless(body, node, own)
            elif node.op == _GENERATOR_READ:
                _draw_generator_state(body, node, own)
            else:
                self._pass_key(node, own)

    def _pass_key(self, node: NodeDef, key: str) -> None:
        """Makes a call, a branch or a loop pass the key to each of its functions."""
        data_inputs = [edge for edge in node.input if not edge.startswith("^")]
        node.input.insert(len(data_inputs), key)  # Control inputs must come last.
        node.attr["T" if node.op in LOOPS else "Tin"].list.type.append(_INT32)
        loop_body = node.attr["body"].func.name if node.op in LOOPS else None
        if loop_body:
            node.ClearField("experimental_type")
            for name in ("output_shapes", "_output_shapes"):
                _add_key_shape(node.attr, name)
        for reference in protos.function_references(node):
            name = reference.name
            reference.name = self._keyed_copy(name, returns_key=name == loop_body)

    def _keyed_copy(self, name: str, *, returns_key: bool) -> str:
        """Adds a copy of a function that also takes a key, and gives the copy's name."""
        function = self._library.add()
        function.CopyFrom(self._functions[name])
        function.signature.name = f"{name}_{next(self._count)}"
        function.signature.input_arg.add(name=_KEY, type=_INT32)
        _add_key_shape(function.attr, "_input_shapes")
        body = _Body(function.node_def, is_function=True)
        self.rewrite(body, list(function.node_def), _KEY)
        if returns_key:
            result = function.signature.output_arg.add(name=f"{_KEY}_next", type=_INT32)
            function.ret[result.name] = body.salted(_KEY, self.new_salt())
        return str(function.signature.name)


def _add_key_shape(attributes: Any, name: str) -> None:
    if name in attributes and attributes[name].list.shape:
        attributes[name].list.shape.add().dim.add(size=2)


def _make_stateless(body: _Body, node: NodeDef, key: str) -> None:
    stateless, original = _STATELESS_OPS[node.op], NodeDef()
    original.CopyFrom(node)
    if node.op in ("RandomGamma", "RandomPoissonV2"):
        # These take the shape of the samples for one parameter, but their stateless equivalents
        # take the shape of the whole result.
        dtype = node.attr["T" if node.op == "RandomGamma" else "R"].type
        shape, parameter = node.input[:2]
        node.input[0] = body.followed_by_shape(shape, node.attr["S"].type, parameter, dtype)
    node.op = stateless.op
    node.attr.clear()
    if original.op == "RandomShuffle":
        seeds = body.philox_inputs(key)
    else:
        seeds = [key]
        node.attr["Tseed"].type = _INT32
    position = stateless.seed_position
    node.input[:] = [*node.input[:position], *seeds, *node.input[position:]]
    for name, source in stateless.attributes.items():
        if source in original.attr:
            node.attr[name].CopyFrom(original.attr[source])


def _draw_generator_state(body: _Body, node: NodeDef, key: str) -> None:
    """Replaces a read of a `tf.random.Generator`'s state by a state drawn from the key.

    The real state would start afresh at each step, and so give the same numbers each time.
    """
    shape = body.constant(np.array([3], np.int32))
    types = {"dtype": _INT64, "T": _INT32, "Tseed": _INT32}
    state = body.add("StatelessRandomUniformFullInt", shape, key, output="output", **types)
    node.op = "Identity"
    node.input[:] = [state]
    node.attr.clear()
    node.attr["T"].type = _INT64
    body.rename_output(node, "value", "output")
