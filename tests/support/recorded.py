"""Reads the types, values and leaf functions of rows recorded from TensorFlow Federated."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf

import fedra as fd

FOLDER = Path(__file__).parents[1] / "conformance" / "recorded"
PLACEMENTS = {"CLIENTS": fd.CLIENTS, "SERVER": fd.SERVER}


def rows(name):
    return [json.loads(line) for line in (FOLDER / name).read_text("utf-8").splitlines()]


def read_type(spec):
    match spec:
        case None:
            return None
        case {"tensor": dtype, "shape": shape}:
            return fd.TensorType(dtype, shape)
        case {"struct": elements}:
            return fd.StructType([(name, read_type(element)) for name, element in elements])
        case {"sequence": element}:
            return fd.SequenceType(read_type(element))
        case {"function": [parameter, result]}:
            return fd.FunctionType(read_type(parameter), read_type(result))
        case {"federated": member, "placement": placement, "all_equal": all_equal}:
            return fd.FederatedType(read_type(member), PLACEMENTS[placement], all_equal)
        case {"abstract": label}:
            return fd.AbstractType(label)
    return fd.PlacementType()


def read_value(value, type_):
    """A recorded value, as a computation would give it back."""
    match type_:
        case fd.TensorType() if type_.dtype.kind == "U":
            return np.vectorize(str.encode, [object])(np.array(value, object))[()]
        case fd.TensorType() if type_.dtype.kind == "c":
            return (np.array(value) @ [1, 1j]).astype(type_.dtype)
        case fd.TensorType():
            array = np.array(value, type_.dtype)
            return array.reshape([dim or 0 for dim in type_.shape]) if value == [] else array[()]
        case fd.StructType() if isinstance(value, dict):
            return {name: read_value(value[name], child) for name, child in type_.elements}
        case fd.StructType():
            return tuple(map(read_value, value, type_.children))
        case fd.FederatedType(all_equal=True):
            return read_value(value, type_.member)
    return [read_value(entry, type_.children[0]) for entry in value]


def _each(function):
    return lambda *structs: tf.nest.map_structure(function, *structs)


_UNARY = {
    "identity": lambda x: x,
    "add_one": _each(lambda x: x + 1),
    "with_square": lambda x: {"value": x, "square": x * x},
    "to_float32": lambda x: tf.cast(x, tf.float32),
    "is_positive": lambda x: x > 0,
    "total": lambda x: tf.reduce_sum(x),
    "byte_length": lambda x: tf.strings.length(x),
    "count_elements": lambda x: x.reduce(0, lambda count, _: count + 1),
    "ratio": lambda x: tf.cast(x.sum, tf.float32) / tf.cast(x.count, tf.float32),
}
_BINARY = {
    "add": _each(lambda a, b: a + b),
    "subtract": lambda a, b: a - b,
    "maximum": lambda a, b: tf.maximum(a, b),
    "count": lambda a, b: a + 1,
    "shift_in": lambda a, b: a * 10 + b,
    "sum_count": lambda a, b: {"sum": a.sum + b, "count": a.count + 1},
    "append": lambda a, b: tf.concat([a, [b]], 0),
    "concat": lambda a, b: tf.concat([a, b], 0),
    "gather": lambda a, b: tf.gather(a, b),
}


def read_leaf(name, type_):
    if name in _UNARY:
        return fd.tf_computation(_UNARY[name], type_.parameter)
    return fd.tf_computation(lambda pair: _BINARY[name](pair[0], pair[1]), type_.parameter)


def operator_call(row):
    """A computation that only applies a row's operator, its arguments, and the recorded result."""
    types = list(map(read_type, row["arg_types"]))
    operands, parameters, arguments = [], [], []
    for type_, value in zip(types, row["args"], strict=True):
        if isinstance(type_, fd.FunctionType):
            operands.append(read_leaf(value, type_))
        elif isinstance(type_, fd.PlacementType):
            operands.append(PLACEMENTS[value])
        else:
            operands.append(None)
            parameters.append(type_)
            arguments.append(read_value(value, type_))

    def apply(*given):
        remaining = iter(given)
        return getattr(fd, row["op"])(*(next(remaining) if o is None else o for o in operands))

    expected = read_value(row["result"], read_type(row["result_type"]))
    return fd.federated_computation(apply, *parameters), arguments, expected
