"""Looks up a node's dtypes and attributes in TensorFlow's op registry, on a driver or worker."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from fedra.errors import FormatError
from fedra.formats.tensorflow.protos import NodeDef


def outputs_of(node: NodeDef, functions: Mapping[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """Each output argument of the op, with the dtype of each tensor that it stands for."""
    definition = functions[node.op].signature if node.op in functions else _definition_of(node)
    for argument in definition.output_arg:
        yield argument.name, _dtypes_of(argument, node, definition)


def input_dtypes(node: NodeDef) -> list[int]:
    """The dtype of each tensor that an op reads."""
    definition = _definition_of(node)
    return [dtype for each in definition.input_arg for dtype in _dtypes_of(each, node, definition)]


def _definition_of(node: NodeDef) -> Any:
    if (definition := op_def_registry.get(node.op)) is None:
        raise FormatError(f"This version of TensorFlow has no op {node.op!r:.80}. Upgrade it.")
    return definition


def _dtypes_of(argument: Any, node: NodeDef, definition: Any) -> list[int]:
    def setting(name: str) -> Any:
        if name in node.attr:
            return node.attr[name]
        return next(field.default_value for field in definition.attr if field.name == name)

    if argument.type_list_attr:
        return list(setting(argument.type_list_attr).list.type)
    count = setting(argument.number_attr).i if argument.number_attr else 1
    return [argument.type or setting(argument.type_attr).type] * count


def dtype_name(number: int) -> str:
    """Fedra's name for a dtype, or TensorFlow's for one that only it has, such as `resource`."""
    return tf.as_dtype(number).base_dtype.name.replace("string", "str")


def dtype_number(name: str) -> int:
    return tf.as_dtype("string" if name == "str" else name).as_datatype_enum


def attributes_of(node: NodeDef) -> dict[str, Any]:
    """A node's attributes as Python values, with defaults and without TensorFlow's private ones."""
    definition = op_def_registry.get(node.op)
    fields = () if definition is None else definition.attr
    settings = {f.name: f.default_value for f in fields if f.HasField("default_value")}
    settings |= {name: value for name, value in node.attr.items() if not name.startswith("_")}
    return {name: _decoded(settings[name]) for name in sorted(settings)}


def _decoded(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return [_plain(f.name, item) for f, items in value.list.ListFields() for item in items]
    if kind is None:
        return None
    return _plain(kind, getattr(value, kind))


def _plain(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode(errors="surrogateescape")
        case "type":
            return dtype_name(value)
        case "shape":
            return None if value.unknown_rank else tf.TensorShape(value).as_list()
        case "tensor":
            return tf.make_ndarray(value)
        case "func":
            return value.name
    return value
