"""`tff.types`: TFF's constructors of types, and its functions that inspect them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import fedra as fd
from fedra import AbstractType, PlacementType, TensorType, Type
from fedra.compat import missing_names, specs
from fedra.compat.specs import to_type
from fedra.compat.specs import to_type as tensorflow_to_type
from fedra.errors import TypeCheckError
from fedra.types import containers, dtypes
from fedra.types.core import Shape as ArrayShape
from fedra.types.relations import tensors_of

__all__ = [
    "AbstractType",
    "ArrayShape",
    "FederatedType",
    "FunctionType",
    "PlacementType",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "TypeNotAssignableError",
    "TypesNotEquivalentError",
    "TypesNotIdenticalError",
    "UnexpectedTypeError",
    "at_clients",
    "at_server",
    "contains",
    "contains_only",
    "count",
    "is_shape_fully_defined",
    "is_structure_of_floats",
    "is_structure_of_integers",
    "is_structure_of_tensors",
    "is_tensorflow_compatible_type",
    "num_elements_in_shape",
    "structure_from_tensor_type_tree",
    "tensorflow_to_type",
    "to_type",
    "type_to_py_container",
    "type_to_tf_tensor_specs",
]
__getattr__ = missing_names.getattr_for(__name__)

Predicate = Callable[[Type], bool]

TypeNotAssignableError = TypesNotEquivalentError = TypeCheckError
TypesNotIdenticalError = UnexpectedTypeError = TypeCheckError


class _Constructor(type):
    """The metaclass of TFF's type classes, which only make instances of Fedra's class `kind`.

    `isinstance` accepts any instance of `kind` for them.
    """

    kind: type[Type]

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is StructWithPythonType:
            return isinstance(instance, fd.StructType) and instance.container is not None
        return isinstance(instance, cls.kind)


class StructType(metaclass=_Constructor):
    kind = fd.StructType

    def __new__(cls, elements: Any) -> Any:
        return specs.to_struct(elements)


class StructWithPythonType(StructType):
    def __new__(cls, elements: Any, container_type: type) -> Any:
        return specs.to_struct(elements, container_type)


class SequenceType(metaclass=_Constructor):
    kind = fd.SequenceType

    def __new__(cls, element: Any) -> Any:
        return fd.SequenceType(to_type(element))


class FunctionType(metaclass=_Constructor):
    kind = fd.FunctionType

    def __new__(cls, parameter: Any, result: Any) -> Any:
        return fd.FunctionType(None if parameter is None else to_type(parameter), to_type(result))


class FederatedType(metaclass=_Constructor):
    kind = fd.FederatedType

    def __new__(cls, member: Any, placement: Any, all_equal: Any = None) -> Any:
        return fd.FederatedType(to_type(member), placement, all_equal)


def at_clients(type_spec: Any, all_equal: bool = False) -> fd.FederatedType:
    return fd.FederatedType(to_type(type_spec), fd.CLIENTS, all_equal)


def at_server(type_spec: Any) -> fd.FederatedType:
    return fd.FederatedType(to_type(type_spec), fd.SERVER)


def count(type_signature: Type, predicate: Predicate) -> int:
    return sum(1 for part in _parts(type_signature) if predicate(part))


def contains(type_signature: Type, predicate: Predicate) -> bool:
    return any(map(predicate, _parts(type_signature)))


def contains_only(type_signature: Type, predicate: Predicate) -> bool:
    return all(map(predicate, _parts(type_signature)))


def is_structure_of_floats(type_spec: Type) -> bool:
    return all(isinstance(a, TensorType) and dtypes.is_floating(a.dtype) for a in type_spec.atoms)


def is_structure_of_integers(type_spec: Type) -> bool:
    return all(isinstance(a, TensorType) and dtypes.is_integer(a.dtype) for a in type_spec.atoms)


def is_structure_of_tensors(type_spec: Type) -> bool:
    return contains_only(type_spec, lambda part: isinstance(part, fd.StructType | TensorType))


def is_tensorflow_compatible_type(type_spec: Type | None) -> bool:
    others = (fd.FederatedType, fd.FunctionType, AbstractType, PlacementType)
    return type_spec is None or not type_spec.contains(*others)


def is_shape_fully_defined(shape: ArrayShape) -> bool:
    return shape is not None and None not in shape


def num_elements_in_shape(shape: ArrayShape) -> int | None:
    known = TensorType("bool", shape).static_shape
    return None if known is None else math.prod(known)


def structure_from_tensor_type_tree(fn: Callable[[TensorType], Any], type_spec: Any) -> Any:
    type_ = to_type(type_spec)
    return containers.nest(type_, map(fn, tensors_of(type_)))


def type_to_tf_tensor_specs(type_spec: Any) -> Any:
    from fedra.formats.tensorflow.graph_defs import spec_of

    return structure_from_tensor_type_tree(spec_of, type_spec)


def type_to_py_container(value: Any, type_spec: Type) -> Any:
    """Puts the structs in a value into the containers that its type has."""
    if isinstance(type_spec, fd.FederatedType) and type_spec.all_equal:
        return type_to_py_container(value, type_spec.member)
    if isinstance(type_spec, fd.FederatedType | fd.SequenceType) and isinstance(value, list):
        return [type_to_py_container(entry, type_spec.children[0]) for entry in value]
    if not isinstance(type_spec, fd.StructType):
        return value
    fields = containers.match_fields(value, type_spec, "The value")
    return containers.build(type_spec, list(map(type_to_py_container, fields, type_spec.children)))


def _parts(type_: Type) -> Iterator[Type]:
    yield type_
    for child in type_.children:
        yield from _parts(child)
