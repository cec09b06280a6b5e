"""Takes apart and builds the Python containers that stand for structs, such as tuples and dicts.

The driver does this for the arguments and results of calls, and for functions that it traces.
"""

import collections
import dataclasses
import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.errors import TypeCheckError
from fedra.types import dtypes
from fedra.types.core import StructType, TensorType, Type

Fields = list[tuple[str | None, Any]]

_UNPACKING = ("UNPACK_SEQUENCE", "UNPACK_EX")


class Record(dict[str, Any]):
    """A dict that can be read as `x["a"]`, `x.a` or `x[0]`, and unpacked as `a, b = x`.

    A function that is traced into a leaf gets one for a named struct that declares no container.
    """

    def __iter__(self) -> Iterator[Any]:
        # Loops, `tf.nest` and code for the first release need the names. Python calls this same
        # method to unpack, so only the caller's instruction tells the two apart.
        caller = sys._getframe(1)
        is_unpacked = dis.opname[caller.f_code.co_code[caller.f_lasti]] in _UNPACKING
        return iter(self.values() if is_unpacked else self.keys())

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(f"There is no field {name!r}. The fields are {', '.join(self)}.")

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


class Numbers(list[Any]):
    """A list of numbers that refuses arithmetic, which a function gets while it is traced.

    A plain list looks like a vector, yet `x * 2` would silently repeat it.
    """

    def _refuse(self, other: Any) -> Any:
        if not isinstance(other, int | float | complex | np.number | list):
            return NotImplemented  # A tensor makes a vector of the list by itself.
        raise TypeCheckError(
            "A list of numbers is a struct, so it has no arithmetic. For a vector, pass a NumPy "
            "array or declare a type such as float32[?]. To join lists, write [*a, *b]."
        )

    __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __imul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse


class _PartlyNamed(tuple[Any, ...]):
    """A tuple that can also be read by name, for a struct in which only some elements have one."""

    __slots__ = ()
    _names: tuple[str | None, ...]

    def __getattr__(self, name: str) -> Any:
        if name in self._names:
            return self[name]
        raise AttributeError(f"There is no field {name!r}.")

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


@functools.lru_cache
def _partly_named(names: tuple[str | None, ...]) -> type:
    return type("Struct", (_PartlyNamed,), {"_names": names, "__slots__": ()})


def fields_of(value: Any) -> Fields | None:
    """The (name, value) pairs in a container, or None if `value` is not one."""
    if isinstance(value, tuple | list):
        names = getattr(type(value), "_fields", None) or getattr(type(value), "_names", None)
        return list(zip(names or [None] * len(value), value, strict=True))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeCheckError(f"The key {key!r} cannot name a field. Use strings as keys.")
        return list(value.items())
    if attrs.has(type(value)):
        return [(field.name, getattr(value, field.name)) for field in attrs.fields(type(value))]
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def with_elements(like: Any, values: Sequence[Any]) -> Any:
    """A container of the same kind and with the same names as `like`, but with other values."""
    # Only the struct's names and container matter here, so its fields are left empty.
    names = [(name, StructType([])) for name, _ in fields_of(like) or ()]
    return build_for_leaf(StructType(names, container=container_of(like)), values)


def elements_of(struct: Any) -> list[Any]:
    return [field for _, field in fields_of(struct) or ()]


def container_of(value: Any) -> type | None:
    """The class in which to return a struct that came as `value`, or None for the default."""
    if isinstance(value, Record | _PartlyNamed):
        return None
    if isinstance(value, Mapping):
        return collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple
    return list if isinstance(value, list) else type(value)


def build(struct: StructType, values: Sequence[Any]) -> Any:
    """Puts the elements of a struct in its container: by default a dict if named, else a tuple."""
    container: Any = struct.container or (dict if struct.is_named else tuple)
    if issubclass(container, dict):
        return container(zip(struct.names, values, strict=True))
    if issubclass(container, tuple | list):
        return getattr(container, "_make", container)(values)
    # This is a dataclass or an attrs class. Its __init__ is skipped, because its converters and
    # __post_init__ have run on these fields once already.
    instance = object.__new__(container)
    for name, value in zip(struct.names, values, strict=True):
        object.__setattr__(instance, str(name), value)
    return instance


def build_for_leaf(struct: StructType, values: Sequence[Any]) -> Any:
    """Like `build`, but for the argument of a traced function, where no name may be lost."""
    if _is_list_of_numbers(struct):
        return Numbers(values)
    if struct.container is not None or not struct.positions:
        return build(struct, values)
    if struct.is_named:
        return Record(zip(struct.positions, values, strict=True))
    return _partly_named(struct.names)(values)


def _is_list_of_numbers(type_: Type) -> bool:
    def is_number(child: Type) -> bool:
        return isinstance(child, TensorType) and child.shape == () and child.dtype != dtypes.STRING

    is_list = isinstance(type_, StructType) and type_.container is list and bool(type_.children)
    return is_list and all(is_number(c) or _is_list_of_numbers(c) for c in type_.children)


def nest(
    type_: Type, atoms: Iterator[Any], builder: Callable[[StructType, Sequence[Any]], Any] = build
) -> Any:
    """Arranges a flat run of values, one for each atom of a type, in the containers of the type."""
    if isinstance(type_, StructType):
        return builder(type_, [nest(child, atoms, builder) for child in type_.children])
    return next(atoms)


def match_fields(value: Any, struct: StructType, where: str) -> Sequence[Any]:
    """The contents of a container in the order of a struct: by name, or else by position."""
    # The two commonest cases take a fast path.
    if type(value) is tuple and len(value) == len(struct.names):
        return value
    if type(value) is dict and struct.is_named and value.keys() == struct.positions.keys():
        return [value[name] for name in struct.positions]
    fields = fields_of(value)
    if fields is None:
        raise TypeCheckError(
            f"{where} should be {struct}, but is a {type(value).__name__}. Pass a tuple or a dict."
        )
    return arrange_fields(fields, struct, where)


def arrange_fields(fields: Fields, struct: StructType, where: str) -> list[Any]:
    """Orders (name, value) pairs as a struct does. Those without a name go by position."""
    positions = [
        index if name is None else struct.positions.get(name)
        for index, (name, _) in enumerate(fields)
    ]
    found = dict(zip(positions, (field for _, field in fields), strict=True))
    problems = [
        f"has an unexpected field {name!r}"
        for (name, _), position in zip(fields, positions, strict=True)
        if position is None
    ]
    if any(name for name, _ in fields):
        missing = (name or index for index, name in enumerate(struct.names) if index not in found)
        problems += [f"lacks the field {name!r}" for name in missing]
    if not problems and len(fields) != len(struct.names):
        problems = [f"has {len(fields)} elements"]
    if problems:
        raise TypeCheckError(f"{where} should be {struct}, but {' and '.join(problems[:4])}.")
    return [found[index] for index in range(len(struct.names))]
