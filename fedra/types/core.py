"""The seven kinds of type, with the rules for forming, printing and assigning each.

The *atoms* of a type are the tensors and sequences that remain when its structs are flattened. Most
of Fedra handles a value as a flat list with one entry for each atom.
"""

from __future__ import annotations

import collections
import enum
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from fedra.attributes import cached_property
from fedra.errors import TypeCheckError
from fedra.types import dtypes

MAX_DEPTH = 64
MAX_SIZE = 100_000

_TypeClass = TypeVar("_TypeClass", bound=type)

# A field's name may not contain the notation's punctuation, so that every type can be parsed back.
NAME_PATTERN = r"[^\s<>{}()\[\]=,*@?](?:[^<>{}()\[\]=,*@?]*[^\s<>{}()\[\]=,*@?])?"
LABEL_PATTERN = r"[A-Z]\w*"

Shape = tuple[int | None, ...] | None


class Placement(enum.Enum):
    """Where a federated value lives."""

    CLIENTS = "CLIENTS"
    SERVER = "SERVER"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


CLIENTS = Placement.CLIENTS
SERVER = Placement.SERVER


@attrs.frozen
class Difference:
    """The first place at which one type is not assignable from another."""

    path: str
    expected: Type
    actual: Type


class Type:
    """The type of a value or computation. Types are immutable, and `str` gives their notation.

    Each argument of a type's constructor is also its attribute, as in `signature.result.member`.
    """

    def is_assignable_from(self, other: Any) -> bool:
        """Whether a value of type `other` may be used where this type is expected."""
        return self.difference_from(_as_type(other)) is None

    def is_equivalent_to(self, other: Any) -> bool:
        """Whether each type is assignable from the other."""
        return self.is_assignable_from(other) and _as_type(other).is_assignable_from(self)

    def difference_from(self, other: Type, path: str = "") -> Difference | None:
        """Why a value of type `other` may not be used here, or None if it may."""
        if self is other or (hash(self) == hash(other) and self == other):
            return None
        if type(self) is not type(other) or not self._admits(other):
            return Difference(path, self, other)
        for step, target, source in self._child_pairs(other):
            if difference := target.difference_from(source, path + step):
                return difference
        return None

    @property
    def children(self) -> tuple[Type, ...]:
        """The types directly inside this one."""
        return ()

    @cached_property
    def atoms(self) -> tuple[Type, ...]:
        """The tensors and sequences inside it, in order, without its structs and placements."""
        return (self,)

    @cached_property
    def containers(self) -> tuple[type | None, ...]:
        """The Python container of each struct in the type. Comparisons of types ignore these."""
        own = (self.container,) if isinstance(self, StructType) else ()
        return own + tuple(found for child in self.children for found in child.containers)

    def contains(self, *kinds: type[Type]) -> bool:
        """Whether this type, or any type inside it, is of one of the given kinds."""
        return not self._kinds.isdisjoint(kinds)

    def _admits(self, other: Any) -> bool:
        """Whether `other`, a type of the same class, is assignable here, if its children are."""
        return True

    def _child_pairs(self, other: Any) -> Iterator[tuple[str, Type, Type]]:
        """For each child: the step of the path to it, its expected type, and its given type."""
        return (("", *pair) for pair in zip(self.children, other.children, strict=True))

    @cached_property
    def _kinds(self) -> frozenset[type[Type]]:
        return frozenset({type(self)}).union(*(child._kinds for child in self.children))

    @cached_property
    def _depth(self) -> int:
        return 1 + max((child._depth for child in self.children), default=0)

    @cached_property
    def _size(self) -> int:
        return 1 + sum(child._size for child in self.children)

    def __attrs_post_init__(self) -> None:
        if self._depth > MAX_DEPTH:
            raise TypeCheckError(f"A type may be nested at most {MAX_DEPTH} deep. Flatten it.")
        if self._size > MAX_SIZE:
            raise TypeCheckError(
                f"A type may have at most {MAX_SIZE:,} parts. Keep numbers in arrays, not structs."
            )

    def __repr__(self) -> str:
        return f"to_type({str(self)!r})"


_read_spec: Callable[[Any], Type]


def install_spec_reader(reader: Callable[[Any], Type]) -> None:
    """Lets the constructors here take whatever `to_type` takes, as in `SequenceType("int32")`.

    `to_type` builds these classes, so this module cannot import it. Its own module calls this.
    """
    global _read_spec  # noqa: PLW0603
    _read_spec = reader


def _as_type(spec: Any) -> Type:
    return spec if isinstance(spec, Type) else _read_spec(spec)


def _as_optional_type(spec: Any) -> Type | None:
    return None if spec is None else _as_type(spec)


def _as_shape(shape: Any) -> Shape:
    if shape is None or getattr(shape, "rank", 0) is None:  # The latter is tf.TensorShape(None).
        return None
    if isinstance(shape, Iterable) and not isinstance(shape, str):
        dims = list(shape)
        if all(dim is None or _is_size(dim) for dim in dims):
            return tuple(None if dim is None else int(dim) for dim in dims)
    raise TypeCheckError(
        f"{shape!r} is not a shape. Give a list of sizes: whole numbers from 0 up, "
        "or None where the size is unknown."
    )


def _is_size(dim: Any) -> bool:
    return (
        isinstance(dim, int | np.integer) and not isinstance(dim, bool) and bool(0 <= dim < 2**63)
    )


def _as_elements(elements: Any) -> tuple[tuple[str | None, Type], ...]:
    items = elements.items() if isinstance(elements, Mapping) else map(_with_name, elements)
    converted = []
    for index, (name, spec) in enumerate(items):
        if name is not None and not _is_valid_name(name):
            raise TypeCheckError(
                f"{name!r} cannot name a field. A name is text with none of <>{{}}()[]=,*@? "
                "and no space at either end."
            )
        try:
            converted.append((name, _as_type(spec)))
        except TypeCheckError as error:
            raise TypeCheckError(f"Field {name or index!r}: {error.message}") from None
    return tuple(converted)


def as_placement(placement: Any) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeCheckError(f"{placement!r} is not a placement. Use CLIENTS or SERVER.")
    return placement


def _with_name(element: Any) -> tuple[Any, Any]:
    is_pair = isinstance(element, tuple) and len(element) == 2
    return element if is_pair and isinstance(element[0], str | None) else (None, element)


def _is_valid_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(re.fullmatch(NAME_PATTERN, name))


def _opaque_to_nest(cls: _TypeClass) -> _TypeClass:
    """Keeps `tf.nest` from taking a type apart, as it does anything that lists attrs fields."""
    delattr(cls, "__attrs_attrs__")
    return cls


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class TensorType(Type):
    """An array, as in `float32[?,784]`. A size of None is unknown, and so is a shape of None."""

    dtype: np.dtype = attrs.field(converter=dtypes.to_dtype)
    shape: Shape = attrs.field(default=(), converter=_as_shape)

    @cached_property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if all of it is known, and otherwise None."""
        if self.shape is None or None in self.shape:
            return None
        return tuple(dim for dim in self.shape if dim is not None)

    def admits_shape(self, shape: Shape) -> bool:
        if self.shape is None or self.shape == shape:
            return True
        if shape is None or len(shape) != len(self.shape):
            return False
        return all(dim in (None, given) for dim, given in zip(self.shape, shape, strict=True))

    def _admits(self, other: TensorType) -> bool:
        return self.dtype == other.dtype and self.admits_shape(other.shape)

    def __str__(self) -> str:
        name = dtypes.name_of(self.dtype)
        if self.shape is None:
            return f"{name}[...]"
        dims = ",".join("?" if dim is None else str(dim) for dim in self.shape)
        return f"{name}[{dims}]" if dims else name


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class StructType(Type):
    """Ordered elements that may have names, as in `<x=float32,int32>`.

    Args:
        elements: A mapping from name to type, or an iterable of types and (name, type) pairs.
        container: The Python class that holds such a value. It plays no part in comparisons.
    """

    elements: tuple[tuple[str | None, Type], ...] = attrs.field(converter=_as_elements)
    container: type | None = attrs.field(default=None, eq=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        for name, count in collections.Counter(filter(None, self.names)).items():
            if count > 1:
                raise TypeCheckError(f"A struct has {count} fields named {name!r}. Rename one.")

    @cached_property
    def names(self) -> tuple[str | None, ...]:
        return tuple(name for name, _ in self.elements)

    @cached_property
    def children(self) -> tuple[Type, ...]:
        return tuple(element for _, element in self.elements)

    @cached_property
    def atoms(self) -> tuple[Type, ...]:
        return tuple(atom for child in self.children for atom in child.atoms)

    @cached_property
    def is_named(self) -> bool:
        """Whether there are elements, and all have names."""
        return bool(self.names) and None not in self.names

    @cached_property
    def positions(self) -> Mapping[str, int]:
        """The position of each named element."""
        return {name: index for index, name in enumerate(self.names) if name is not None}

    def atom_range(self, index: int) -> slice:
        """Where the atoms of one element lie among those of the struct."""
        return slice(*self._atom_offsets[index : index + 2])

    def step(self, index: int) -> str:
        """The text that an error's path gets for one element, such as `.x` or `[0]`."""
        name = self.names[index]
        return f"[{index}]" if name is None else f".{name}"

    def with_children(self, children: Iterable[Type]) -> StructType:
        """A struct with the same names and container, but with other types for its elements."""
        return StructType(zip(self.names, children, strict=True), container=self.container)

    @cached_property
    def _atom_offsets(self) -> list[int]:
        return [0, *itertools.accumulate(len(child.atoms) for child in self.children)]

    def _admits(self, other: StructType) -> bool:
        return len(self.names) == len(other.names) and all(
            given in (None, name) for name, given in zip(self.names, other.names, strict=True)
        )

    def _child_pairs(self, other: StructType) -> Iterator[tuple[str, Type, Type]]:
        for index, child in enumerate(self.children):
            yield self.step(index), child, other.children[index]

    def __str__(self) -> str:
        fields = (f"{name}={child}" if name else str(child) for name, child in self.elements)
        return f"<{','.join(fields)}>"


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class SequenceType(Type):
    """Any number of elements of one type, as in `int32*`."""

    element: Type = attrs.field(converter=_as_type)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.element.contains(SequenceType, FederatedType, FunctionType):
            raise TypeCheckError(
                f"There is no sequence of {self.element}: "
                "elements cannot hold sequences, placed values or functions."
            )

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.element,)

    def __str__(self) -> str:
        return f"{self.element}*"


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class FunctionType(Type):
    """A computation, as in `(int32 -> bool)`. A parameter of None means that it takes nothing."""

    parameter: Type | None = attrs.field(converter=_as_optional_type)
    result: Type = attrs.field(converter=_as_type)

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.result,) if self.parameter is None else (self.parameter, self.result)

    def _admits(self, other: FunctionType) -> bool:
        return (self.parameter is None) == (other.parameter is None)

    def _child_pairs(self, other: FunctionType) -> Iterator[tuple[str, Type, Type]]:
        if self.parameter is not None and other.parameter is not None:
            # The given function must accept all that the expected one does, so the roles swap.
            yield ".parameter", other.parameter, self.parameter
        yield ".result", self.result, other.result

    def __str__(self) -> str:
        return f"({self.parameter or ''} -> {self.result})"


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class FederatedType(Type):
    """A placed value, as in `{int32}@CLIENTS` or `int32@SERVER`.

    Args:
        member: The type of what each participant has.
        placement: `CLIENTS` or `SERVER`.
        all_equal: Whether all participants have the same value. By default, only at the server.
    """

    member: Type = attrs.field(converter=_as_type)
    placement: Placement = attrs.field(converter=as_placement)
    all_equal: bool = attrs.field(default=None)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        all_equal = self.placement is SERVER if self.all_equal is None else bool(self.all_equal)
        object.__setattr__(self, "all_equal", all_equal)
        if self.member.contains(FederatedType, FunctionType):
            raise TypeCheckError(
                f"{self.member} cannot be placed at {self.placement}: "
                "a placed value cannot hold placed values or functions."
            )

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.member,)

    @cached_property
    def atoms(self) -> tuple[Type, ...]:
        return self.member.atoms

    @property
    def is_per_client(self) -> bool:
        """Whether each client has a value of its own."""
        return self.placement is CLIENTS and not self.all_equal

    def with_member(self, member: Type) -> FederatedType:
        return FederatedType(member, self.placement, self.all_equal)

    def _admits(self, other: FederatedType) -> bool:
        return self.placement is other.placement and (other.all_equal or not self.all_equal)

    def __str__(self) -> str:
        member = str(self.member) if self.all_equal else f"{{{self.member}}}"
        return f"{member}@{self.placement}"


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class AbstractType(Type):
    """A type variable, as in `T`."""

    label: str

    def __attrs_post_init__(self) -> None:
        # The capital tells a type variable from a misspelt dtype.
        if not (isinstance(self.label, str) and re.fullmatch(LABEL_PATTERN, self.label)):
            raise TypeCheckError(
                f"{self.label!r} cannot label an abstract type. Use a capitalized word, such as T."
            )

    def _admits(self, other: AbstractType) -> bool:
        return self.label == other.label

    def __str__(self) -> str:
        return self.label


@_opaque_to_nest
@attrs.frozen(slots=False, repr=False, cache_hash=True)
class PlacementType(Type):
    """The type of `CLIENTS` and `SERVER` themselves, written `placement`."""

    def __str__(self) -> str:
        return "placement"
