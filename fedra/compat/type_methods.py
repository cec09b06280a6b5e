"""The methods that TensorFlow Federated's types have, and Fedra's do not.

Importing `fedra.compat.tff` adds them to Fedra's own classes, for the whole of the driver's
process. Subclasses would not do, because a user's code also gets types from signatures, from
traced values and from other types. No method here replaces one of Fedra's.
"""

import textwrap
from collections.abc import Iterator
from typing import Any

from fedra.errors import TypeCheckError
from fedra.types import FederatedType, FunctionType, SequenceType, StructType, Type
from fedra.types.relations import require_assignable


def install() -> None:
    for kind, name, method in additions():
        setattr(kind, name, method)


def additions() -> Iterator[tuple[type[Type], str, Any]]:
    """Each class that gets a method, with the method's name and the method."""
    for kind, methods in ((Type, _TypeMethods), (StructType, _StructMethods)):
        for name, method in vars(methods).items():
            if callable(method) or isinstance(method, property):
                yield kind, name, method


class _TypeMethods:
    def compact_representation(self: Any) -> str:
        return str(self)

    def formatted_representation(self: Any) -> str:
        return _formatted(self)

    def is_identical_to(self: Any, other: Type) -> bool:
        return bool(self == other and self.containers == other.containers)

    def check_assignable_from(self: Any, source_type: Type) -> None:
        require_assignable(self, source_type, "The value")

    def check_equivalent_to(self: Any, other: Type) -> None:
        if not self.is_equivalent_to(other):
            raise TypeCheckError(f"{self} is not equivalent to {other}.")

    def check_identical_to(self: Any, other: Type) -> None:
        if not self.is_identical_to(other):
            raise TypeCheckError(f"{self} differs from {other}, or has other Python containers.")


class _StructMethods:
    @property
    def python_container(self: Any) -> type | None:
        return self.container

    def __getitem__(self: Any, key: int | str | slice) -> Any:
        return self.children[self.positions[key] if isinstance(key, str) else key]

    def __getattr__(self: Any, name: str) -> Type:
        # Copying and unpickling ask for attributes before there are any elements.
        for field, element in vars(self).get("elements", ()):
            if field == name:
                return element
        raise AttributeError(f"The struct has no field {name!r}.")

    def __iter__(self: Any) -> Iterator[Type]:
        return iter(self.children)

    def __len__(self: Any) -> int:
        return len(self.children)

    def __bool__(self) -> bool:
        return True  # With `__len__` alone an empty struct would be false, and pass for None.


def _formatted(type_: Type) -> str:
    match type_:
        case StructType() if type_.elements:
            fields = (f"{n}={_formatted(t)}" if n else _formatted(t) for n, t in type_.elements)
            return "\n".join(["<", textwrap.indent(",\n".join(fields), "  "), ">"])
        case SequenceType():
            return f"{_formatted(type_.element)}*"
        case FederatedType():
            member = _formatted(type_.member)
            if not type_.all_equal:
                member = "{" + member + "}"
            return f"{member}@{type_.placement}"
        case FunctionType():
            parameter = _formatted(type_.parameter) if type_.parameter else ""
            return f"({parameter} -> {_formatted(type_.result)})"
    return str(type_)
