"""Wraps a trained or compiled model as a typed computation, on the driver."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedra.errors import FormatError, TypeCheckError
from fedra.formats import executorch_programs
from fedra.formats.effects import EXECUTORCH_FORMAT, LITERT_FORMAT, effectful_ops
from fedra.ir.leaf import Leaf
from fedra.language import front_ends
from fedra.language.arguments import Arguments
from fedra.language.computation import Computation, TypedComputation
from fedra.types import FunctionType, StructType, Type, containers, to_type
from fedra.types.relations import require_assignable

Fields = Sequence[tuple[str | None, Type]]

_DEFAULT_SIGNATURE = "serving_default"
_KINDS_OF_MODEL = (
    "a Keras model, a .keras file, a SavedModel, or a .tflite or .pte file or its bytes"
)


def from_model(model: Any, type: Any = None, *, signature: str | None = None) -> Computation:
    """Makes a computation that runs a model for inference, with the weights that it has now.

    A model with one input takes that tensor, and one with several takes a struct. Likewise for its
    outputs. Where the model names them, they go by name. The exception is a .tflite file that Fedra
    compiled, whose tensors go by position unless `type` has their names.

    Args:
        model: A Keras model or .keras file, a SavedModel or its folder, or a .tflite or .pte file
            or its bytes.
        type: The function type that you expect, which must be equivalent to the model's own. It
            may list named inputs and outputs in another order, and then that order holds.
        signature: Which signature of a SavedModel to use, if not the default or only one.
    """
    expected = None if type is None else to_type(type)
    if expected is not None and not isinstance(expected, FunctionType):
        raise TypeCheckError(f"The type of a model is a function type, not {expected}.")
    computation = _of_any_model(model, expected, signature)
    if expected is not None:
        actual, name = computation.type_signature, f"The model {computation.__name__}"
        require_assignable(expected, actual, name)
        if not expected.is_equivalent_to(actual):
            raise TypeCheckError(
                f"{name} has the wrong type.\n  expected: {expected}\n  actual:   {actual}"
            )
    return computation


def _of_any_model(model: Any, expected: FunctionType | None, signature: str | None) -> Computation:
    name = "model"
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        name, model = re.sub(r"\W", "_", path.stem) or name, _read(path)
    if hasattr(model, "signatures"):
        return _of_saved_model(model, name, expected, signature)
    if signature is not None:
        raise TypeCheckError("Only a SavedModel has signatures to choose from. Leave that out.")
    if isinstance(model, bytes | bytearray | memoryview):
        try:
            return _of_bytes(bytes(model), name, expected)
        except FormatError as error:
            raise FormatError(f"Cannot read the model {name}. {error.message}") from None
    if "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model):
        return _of_keras(model, expected)
    raise TypeCheckError(f"from_model takes {_KINDS_OF_MODEL}, not a {model.__class__.__name__}.")


def _read(path: Path) -> Any:
    if path.is_dir():
        if not any(path.glob("saved_model.pb*")):
            raise FormatError(f"The folder {path} is not a SavedModel: it has no saved_model.pb.")
        import tensorflow as tf

        return tf.saved_model.load(path)
    if path.suffix == ".keras" and path.exists():
        import keras

        return keras.saving.load_model(path, compile=False)
    return path.read_bytes()


def _of_bytes(payload: bytes, name: str, expected: FunctionType | None) -> Computation:
    if payload[4:6] == b"ET":
        return _of_executorch(payload, name)
    if payload[4:8] == b"TFL3":
        return _of_litert(payload, name, expected)
    raise FormatError(f"from_model takes {_KINDS_OF_MODEL}, and this is none of them.")


def _of_executorch(payload: bytes, name: str) -> Computation:
    method = executorch_programs.read(payload)
    if None in (*method.inputs, *method.outputs):
        raise FormatError("All of its inputs and outputs must be tensors of plain dtypes.")
    inputs = [(None, type_) for type_ in method.inputs if type_]
    outputs = [(None, type_) for type_ in method.outputs if type_]
    if recorded := _recorded(method.recorded_type, inputs, outputs):
        return _of_recorded(name, recorded, EXECUTORCH_FORMAT, payload)
    return _of_leaf(name, inputs, outputs, EXECUTORCH_FORMAT, payload)


def _of_litert(payload: bytes, name: str, expected: FunctionType | None) -> Computation:
    from fedra.formats import litert_models

    inputs, outputs = (
        [(port.name, port.type) for port in side] for side in litert_models.ports_of(payload)
    )
    if recorded := _recorded(litert_models.recorded_type(payload), inputs, outputs):
        # The first release compiled files without names, and its callers go by position.
        parameters = [] if recorded.parameter is None else recorded.parameter.atoms
        unnamed = [[(None, atom) for atom in side] for side in (parameters, recorded.result.atoms)]
        by_position = _of_leaf(name, unnamed[0], unnamed[1], LITERT_FORMAT, payload)
        if expected is None or expected == by_position.type_signature:
            return by_position
        if expected.is_equivalent_to(recorded):
            return _of_recorded(name, recorded, LITERT_FORMAT, payload)
    input_order = _order(inputs, expected, "parameter")
    output_order = _order(outputs, expected, "result")
    payload = litert_models.reordered(payload, input_order, output_order)
    inputs, outputs = [inputs[i] for i in input_order], [outputs[i] for i in output_order]
    return _of_leaf(name, inputs, outputs, LITERT_FORMAT, payload)


def _recorded(text: str | None, inputs: Fields, outputs: Fields) -> FunctionType | None:
    """The type that Fedra's compiler recorded in a file, unless the file has changed since.

    It has the order, the nesting and the sizes, which the file's own format may lose.
    """
    recorded = None if text is None else to_type(text)
    if not isinstance(recorded, FunctionType):
        return None
    tensors = [atom for side in recorded.children for atom in side.atoms]
    ports = [type_ for _, type_ in (*inputs, *outputs)]
    fits = len(tensors) == len(ports) and all(map(_admits, ports, tensors))
    return recorded if fits else None


def _admits(port: Type, tensor: Type) -> bool:
    return port.is_assignable_from(tensor)


def _of_recorded(name: str, type_: FunctionType, format_: str, payload: bytes) -> Computation:
    parameter = type_.parameter
    arguments = Arguments.of_parameter(parameter)
    if isinstance(parameter, StructType) and len(parameter.names) > 1:
        arguments = Arguments(parameter, parameter.names)
    return TypedComputation.of_definition(Leaf(name, type_, format_, payload), arguments)


def _of_leaf(
    name: str, inputs: Fields, outputs: Fields, format_: str, payload: bytes
) -> Computation:
    arguments = Arguments.of_fields(inputs)
    result = outputs[0][1] if len(outputs) == 1 else StructType(outputs)
    leaf = Leaf(name, FunctionType(arguments.parameter, result), format_, payload)
    return TypedComputation.of_definition(leaf, arguments)


def _of_keras(model: Any, expected: FunctionType | None) -> Computation:
    import keras
    import tensorflow as tf

    if keras.backend.backend() != "tensorflow":
        raise TypeCheckError("from_model needs Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    try:
        layout = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        if expected is None or expected.parameter is None or not model.built:
            raise TypeCheckError(
                f"The model {model.name} does not say what it takes. "
                "Build it on a keras.Input, or call it once and give from_model its type."
            ) from None
        return _traced(model.name, lambda x: model(x, training=False), [(None, expected.parameter)])
    tensors = keras.tree.flatten(layout)
    names = sorted(layout) if isinstance(layout, dict) else [tensor.name for tensor in tensors]
    if len(names) != len(tensors) or any(re.match(r"(input_layer|keras_tensor)", n) for n in names):
        names = [None] * len(tensors)  # Keras numbers these anew in each process.
    specs = (tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
    inputs: Fields = list(zip(names, map(to_type, specs), strict=True))
    order = _order(inputs, expected, "parameter", are_ordered=not isinstance(layout, dict))

    def call(*given: Any) -> Any:
        flat = [given[order.index(position)] for position in range(len(given))]
        result = model(keras.tree.pack_sequence_as(layout, flat), training=False)
        return _with_outputs_in_order(result, expected)

    def call_frozen(*given: Any) -> Any:
        with keras.StatelessScope(values):
            return call(*given)

    fields = [inputs[position] for position in order]
    computation = _traced(model.name, call, fields)
    # Variables that a loop reads, as in a recurrent layer, would keep the model on TensorFlow.
    if isinstance(leaf := computation.definition, Leaf) and "VarHandleOp" in effectful_ops(leaf):
        values = [(variable, variable.numpy()) for variable in model.variables]
        return _traced(model.name, call_frozen, fields)
    return computation


def _of_saved_model(
    model: Any, name: str, expected: FunctionType | None, signature: str | None
) -> Computation:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    known = list(model.signatures)
    key = signature or (known[0] if len(known) == 1 else _DEFAULT_SIGNATURE)
    if key not in known:
        raise FormatError(
            f"The SavedModel has no signature {key!r}. It has {', '.join(known) or 'none'}. "
            "Pass one as signature=..., or save it with one."
        )
    function = model.signatures[key]
    specs = function.structured_input_signature[1]
    output_names = sorted(function.structured_outputs)
    inputs: Fields = [(key, to_type(specs[key])) for key in sorted(specs)]
    inputs = [inputs[position] for position in _order(inputs, expected, "parameter")]
    # With constants in place of its variables, the graph can go to any backend.
    frozen = convert_variables_to_constants_v2(
        function, lower_control_flow=False, aggressive_inlining=True
    )
    if any(tensor.dtype == tf.resource for tensor in frozen.inputs):
        frozen = None

    def call(*given: Any) -> Any:
        named = {str(key): tensor for (key, _), tensor in zip(inputs, given, strict=True)}
        results = frozen(*tf.nest.flatten(named)) if frozen else function(**named)
        flat = tf.nest.flatten(results)
        if len(output_names) == 1:
            return flat[0]
        return _with_outputs_in_order(dict(zip(output_names, flat, strict=True)), expected)

    return _traced(name, call, inputs)


def _traced(name: str, call: Callable[..., Any], inputs: Fields) -> Computation:
    import tensorflow as tf

    arguments = Arguments.of_fields(inputs)
    unconverted = tf.autograph.experimental.do_not_convert(call)

    def model(*values: Any, **named: Any) -> Any:
        return unconverted(*values, *named.values())

    model.__name__ = name
    return TypedComputation(
        front_ends.tracer_of(front_ends.TENSORFLOW)(model, arguments), arguments, None
    )


def _order(
    fields: Sequence[tuple[str | None, Any]],
    expected: FunctionType | None,
    side: str,
    are_ordered: bool = False,
) -> list[int]:
    """The order for a model's inputs or outputs, as positions in `fields`.

    It is the order of the expected type, if its `side` ("parameter" or "result") has the same
    names. Otherwise fields are sorted by name, unless they lack names or `are_ordered` already.
    """
    names, wanted = [name for name, _ in fields], getattr(expected, side, None)
    if None not in names and isinstance(wanted, StructType) and set(wanted.names) == set(names):
        return [names.index(name) for name in wanted.names]
    if None in names or are_ordered:
        return list(range(len(names)))
    return sorted(range(len(names)), key=lambda position: _natural_sort_key(str(names[position])))


def _natural_sort_key(name: str) -> list[Any]:
    """Sorts output_2 before output_10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _with_outputs_in_order(result: Any, expected: FunctionType | None) -> Any:
    if not isinstance(result, dict):
        return result
    fields = containers.fields_of(result) or []
    return dict(fields[position] for position in _order(fields, expected, "result"))
