"""Traces TensorFlow functions into leaves, and calls one leaf from another, on the driver."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from fedra.arrays.graph import Graph
from fedra.backends.tensorflow import array_ops
from fedra.errors import TypeCheckError
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.formats.tensorflow import extraction, graph_defs
from fedra.formats.tensorflow.graph_defs import INPUT
from fedra.ir.leaf import Leaf, require_local_data
from fedra.language import keras_seeds, leaves, tensorflow_draws
from fedra.language.arguments import Arguments, name_of
from fedra.language.computation import Computation, PolymorphicComputation
from fedra.language.decorators import tf_computation
from fedra.language.python_draws import warn_of_python_draws
from fedra.language.tracing import Closure, Traced, current_leaf, in_leaf, type_of
from fedra.types import (
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    containers,
    to_type,
)
from fedra.types.relations import require_assignable
from fedra.types.tensors import to_tensor
from fedra.values import lengths, packing

_unconverted = tf.autograph.experimental.do_not_convert


def trace_leaf(function: Callable[..., Any], arguments: Arguments) -> Closure:
    name, parameter = name_of(function), arguments.parameter
    own = parameter or StructType([])
    require_local_data(own, f"The tf_computation {name}")
    scope = _Scope(len(own.atoms))
    result_types = []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with scope.opened():
            values = arguments.unpack(_structured(own, tensors), containers.elements_of)
            result = arguments.invoke(function, values, through=with_control_flow(function))
            result_types.append(type_of(result, f"The result of {name}"))
            require_local_data(result_types[-1], f"The tf_computation {name}")
            return list(_flattened(result, result_types[-1], f"The result of {name}"))

    specs = [graph_defs.spec_of(atom, INPUT.format(i)) for i, atom in enumerate(own.atoms)]
    with warn_of_python_draws(function, "To draw anew each time, use tf.random."):
        traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
    with tf.init_scope():
        payload = extraction.extract(traced, len(specs) + len(scope.captured))
    signature = FunctionType(parameter, result_types[-1])
    rerun = functools.partial(_rerun, function, arguments)
    return leaves.closure_of(name, signature, TENSORFLOW_FORMAT, payload, scope.captured, rerun)


def trace_seeded_leaf(function: Callable[..., Any], arguments: Arguments) -> Closure:
    """Like `trace_leaf`, but the leaf's random draws depend only on its first two arguments.

    Those are an `int64[2]` seed and an int32 number.
    """
    closure = trace_leaf(function, arguments)
    assert isinstance(closure.function, Leaf)
    payload = tensorflow_draws.with_seeded_draws(closure.function.payload)
    return attrs.evolve(closure, function=attrs.evolve(closure.function, payload=payload))


def seeded_step(function: Callable[..., Any]) -> Computation:
    """A computation that `trace_seeded_leaf` traces, without AutoGraph."""
    return PolymorphicComputation(_unconverted(function), trace_seeded_leaf)


def seeding(seed: tf.Tensor, number: tf.Tensor) -> contextlib.AbstractContextManager[tf.Tensor]:
    return contextlib.nullcontext(tensorflow_draws.seed_of_batch(seed, number))


def _rerun(
    function: Callable[..., Any], arguments: Arguments, closure: Closure, atoms: Sequence[Any]
) -> Sequence[Any]:
    own, result_type = arguments.parameter or StructType([]), closure.type_signature.result
    # A variant does not keep its dataset's generator alive, so this list lasts to the end.
    given = list(map(_eager_value, atoms, closure.function.type_signature.children[0].atoms))
    inputs = [
        tf.data.experimental.to_variant(x) if isinstance(x, tf.data.Dataset) else x for x in given
    ]
    scope = _Scope(len(own.atoms))
    scope.captured = leaves.captured_in(closure, inputs)
    with in_leaf(scope):
        values = arguments.unpack(
            _structured(own, inputs[: len(own.atoms)]), containers.elements_of
        )
        result = arguments.invoke(function, values)
        results = _flattened(result, result_type, f"The result of {name_of(function)}")
        return list(map(_atom_of, results, result_type.atoms))


def _eager_value(atom: Any, type_: Type) -> tf.Tensor | tf.data.Dataset:
    if not isinstance(type_, SequenceType):
        return from_numpy(atom)
    specs = graph_defs.element_specs(type_)
    return tf.data.Dataset.from_generator(lambda: map(tuple, atom), output_signature=specs)


def _atom_of(tensor: tf.Tensor, type_: Type) -> Any:
    if not isinstance(type_, SequenceType):
        return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)
    dataset = tf.data.experimental.from_variant(tensor, graph_defs.element_specs(type_))
    elements = lengths.read_to_end(iter(dataset), "A leaf's dataset")
    types = type_.element.atoms
    return packing.stack([list(map(_atom_of, element, types)) for element in elements], types)


def straight_line_computation(function: Callable[..., Any]) -> Computation:
    """A `tf_computation` without AutoGraph, which would take longer than the trace itself."""
    return tf_computation(_unconverted(function))


def from_numpy(array: Any) -> tf.Tensor:
    return tf.constant(array, tf.as_dtype(array.dtype))


def run_graph(graph: Graph, arguments: Sequence[Any]) -> list[tf.Tensor]:
    return graph.run(array_ops.OPS, map(tf.convert_to_tensor, arguments))


def call_in_graph(closure: Closure, argument: Any) -> Any:
    """Adds a leaf's ops to the graph being built: another leaf's, or a user's `tf.function`'s."""
    leaf = closure.function
    if not isinstance(leaf, Leaf) or leaf.format != TENSORFLOW_FORMAT:
        return leaves.call_array_leaf(closure, argument, _to_atom, run_graph)
    inputs = leaves.inputs_of(closure, argument, _to_atom)
    if current_leaf.get() is None or tf.executing_eagerly():
        # TensorFlow's own runtime will run this, and looks functions up in the eager context.
        for function in graph_defs.runnable(leaf).library.function:
            if not context.context().has_function(function.signature.name):
                context.context().add_function_def(function)
    # A gradient tape sees the call of a function, but not imported ops.
    call = tf.function(lambda *tensors: graph_defs.inline(leaf, tensors)[0], autograph=False)
    return _structured(leaf.type_signature.result, call(*inputs))


class _Scope:
    """The leaf that is being traced, with a placeholder for each value that it has captured."""

    def __init__(self, input_count: int) -> None:
        self.captured: dict[Traced, tf.Tensor] = {}
        self._input_count = input_count
        # A graph refers to its variables only weakly. One that is made in a `tf.init_scope`, as
        # Keras makes an optimizer's slots, must last until the leaf has stored its value.
        self._variables: list[tf.Variable] = []

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._graph = tf.compat.v1.get_default_graph()
        # A global seed would be stored in the leaf, and give every worker the same draws.
        self._graph.seed = None
        with (
            in_leaf(self),
            tf.variable_creator_scope(self._make_variable),
            keras_seeds.restoring_global_generator(),
        ):
            yield

    @_unconverted
    def _make_variable(self, _: Any, **kwargs: Any) -> tf.Variable:
        self._variables.append(_local_variable(**kwargs))
        return self._variables[-1]

    def call(self, closure: Closure, argument: Any) -> Any:
        return call_in_graph(closure, argument)

    def capture(self, value: Traced) -> tf.Tensor:
        type_ = leaves.type_to_capture(value)
        if value not in self.captured:
            spec = graph_defs.spec_of(type_)
            name = INPUT.format(self._input_count + len(self.captured))
            with (
                self._graph.as_default(),
                self._graph.name_scope(None),
                tf.control_dependencies(None),
            ):
                self.captured[value] = tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
        return self.captured[value]


def _local_variable(*, initial_value: Any = None, **kwargs: Any) -> tf.Variable:
    """Makes a variable inside the graph. `tf.function` would lift it out, to outlast the call."""
    kwargs["experimental_enable_variable_lifting"] = False
    initializer = initial_value if callable(initial_value) else lambda: initial_value
    is_generator = kwargs.get("name") == extraction.KERAS_GENERATOR_STATE
    if is_generator and not keras_seeds.is_making_seeded_generator():
        # Keras has drawn a seed with Python, which would be the same for each client and call.
        initializer = functools.partial(extraction.random_state, (2,))
    return default_variable_creator_v2(initial_value=initializer, **kwargs)


def with_control_flow(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has AutoGraph turn `if`, `while` and `for` on tensors into ops."""

    # Converting a tf.function itself would change it in place.
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    enabled = type(status)(type(status.status).ENABLED)
    converted = autograph.tf_convert(call, enabled, user_requested=True)

    def raising_the_original(*args: Any, **kwargs: Any) -> Any:
        try:
            return converted(*args, **kwargs)
        except Exception as error:
            original = _before_autograph(error)
            if original is error:
                raise
        raise original

    return raising_the_original


def _before_autograph(error: BaseException) -> BaseException:
    """The exception that a user's code raised, for the stand-in that AutoGraph makes of it.

    The stand-in has none of its attributes, and is often of another class.
    """
    original = error
    while hasattr(original.__context__, "ag_error_metadata") and _is_stand_in(original):
        assert original.__context__ is not None
        original = original.__context__
    if original is not error:
        # The traceback goes through generated code, so the note has the user's own lines.
        original.add_note(error.__context__.ag_error_metadata.get_message())  # type: ignore[union-attr]
    return original


def _is_stand_in(error: BaseException) -> bool:
    return any(str(text).startswith("in user code:") for text in (error, *error.args))


def _structured(type_: Type, tensors: Sequence[tf.Tensor]) -> Any:
    """Arranges flat tensors as the Python value of a type, with a dataset for each sequence."""
    atoms = (
        _to_dataset(tensor, atom) if isinstance(atom, SequenceType) else tensor
        for tensor, atom in zip(tensors, type_.atoms, strict=True)
    )
    return leaves.nested(type_, atoms)


def _to_dataset(variant: tf.Tensor, sequence: SequenceType) -> tf.data.Dataset:
    if not sequence.element.atoms:
        raise TypeCheckError(f"tf.data has no datasets of {sequence}. Give the elements a field.")
    flat = tf.data.experimental.from_variant(variant, graph_defs.element_specs(sequence))
    return flat.map(
        _unconverted(lambda *atoms: containers.nest(sequence.element, iter(atoms), _build_element))
    )


def _build_element(struct: StructType, values: Sequence[Any]) -> Any:
    """Builds a struct for tf.data, which mistakes a list for a tensor and knows no dataclasses."""
    if struct.container is not None and not issubclass(struct.container, tuple | dict):
        struct = StructType(struct.elements)
    return containers.build_for_leaf(struct, values)


def _flattened(value: Any, type_: Type, where: str) -> Iterator[tf.Tensor]:
    """The inverse of `_structured`, which also checks the value against the type."""
    return leaves.flattened(value, type_, where, _to_atom)


def _to_atom(value: Any, type_: SequenceType | TensorType, where: str) -> tf.Tensor:
    if isinstance(type_, SequenceType):
        return _to_variant(value, type_, where)
    return _to_tensor(value, type_, where)


def _to_variant(dataset: Any, sequence: SequenceType, where: str) -> tf.Tensor:
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeCheckError(f"{where} should be {sequence}. In a leaf, pass a tf.data.Dataset.")
    is_spread = type(dataset.element_spec) is tuple  # tf.data passes a tuple as several arguments.

    def flatten(*parts: Any) -> tuple[tf.Tensor, ...]:
        element = parts if is_spread else parts[0]
        return tuple(_flattened(element, sequence.element, f"{where}[element]"))

    return tf.data.experimental.to_variant(dataset.map(_unconverted(flatten)))


def _to_tensor(value: Any, type_: TensorType, where: str) -> tf.Tensor:
    spec = graph_defs.spec_of(type_)
    if not any(isinstance(part, Traced) or tf.is_tensor(part) for part in tf.nest.flatten(value)):
        return tf.constant(to_tensor(value, type_, where), spec.dtype)
    tensor = tf.convert_to_tensor(value)
    actual = to_type(tf.TensorSpec(tensor.shape, tensor.dtype))
    if not type_.is_assignable_from(actual) and spec.is_compatible_with(tensor):
        return tf.ensure_shape(tensor, spec.shape)  # TensorFlow does not know the shape yet.
    require_assignable(type_, actual, where)
    return tensor
