"""Divides a program's parameter into the inputs that a review tells apart."""

from collections.abc import Iterator

import attrs

from fedra.review import wording
from fedra.review.flows import ROWS, Flow, Trait, declared, sequence
from fedra.types import FederatedType, SequenceType, StructType, TensorType, Type
from fedra.values.value import part_types

# Any further inputs share the last bit, so that a set of inputs stays a small integer.
_MOST_BITS = 1024


@attrs.frozen
class Input:
    """A tensor of each client's, or some tensors of the driver's that have one name.

    Attributes:
        bit: What stands for it in the `sources` of a flow.
        name: Its path in the parameter, in quotes, since the names in that are the driver's.
        has_rows: Whether it is taken for the site's data.
    """

    bit: int
    name: str
    types: tuple[Type, ...]
    is_per_client: bool
    has_rows: bool


class Inputs:
    """The inputs of a program, and a flow for each atom of its parameter."""

    def __init__(self, parameter: Type | None) -> None:
        self.all: list[Input] = []
        atoms = () if parameter is None else _per_client_atoms(parameter)
        # Held data also fits a fixed number of rows. Beside data of open size, it is rather state.
        self._has_fixed_rows = not any(map(has_rows, atoms))
        self.flows = [] if parameter is None else list(self._flows(parameter, "", False))

    def among(self, bits: int) -> list[Input]:
        found = []
        while bits:
            lowest = bits & -bits
            found.append(self.all[lowest.bit_length() - 1])
            bits ^= lowest
        return found

    def _flows(self, type_: Type, path: str, is_per_client: bool) -> Iterator[Flow]:
        if isinstance(type_, FederatedType):
            yield from self._flows(type_.member, path, type_.is_per_client)
        elif isinstance(type_, StructType) and (is_per_client or not path or _has_parts(type_)):
            for position, child in enumerate(type_.children):
                yield from self._flows(
                    child, wording.extended(path, type_, position), is_per_client
                )
        elif not is_per_client:
            if type_.atoms:
                bit = self._add(path, type_.atoms, is_per_client=False, has_rows=False)
                yield from (Flow(sources=bit) for _ in type_.atoms)
        elif isinstance(type_, SequenceType):
            pairs = zip(wording.paths_in(type_.element, path), type_.element.atoms, strict=True)
            columns = [self._own(atom, name, has_rows=True) for name, atom in pairs]
            is_one = not any(x.has_row_axis for x in columns)
            yield sequence(x.having(Trait.ONE_ROW, is_one) for x in columns)
        elif self._has_fixed_rows and isinstance(type_, TensorType) and type_.shape:
            flow = self._own(type_, path, has_rows=True).having(Trait.FIXED)
            yield flow.shaped((ROWS, *type_.shape[1:]))
        else:
            yield self._own(type_, path, has_rows(type_))

    def _own(self, type_: Type, path: str, has_rows: bool) -> Flow:
        bit = self._add(path, (type_,), is_per_client=True, has_rows=has_rows)
        flow = Flow(sources=bit, counted=bit, traits=Trait.DATA) if has_rows else Flow(sources=bit)
        return declared(flow, type_)

    def _add(self, path: str, types: tuple[Type, ...], is_per_client: bool, has_rows: bool) -> int:
        if len(self.all) == _MOST_BITS - 1:
            self.all.append(Input(1 << len(self.all), "all further inputs", (), True, True))
        elif len(self.all) < _MOST_BITS:
            name = wording.quoted(path) if path else "the data" if is_per_client else "argument"
            self.all.append(Input(1 << len(self.all), name, types, is_per_client, has_rows))
        return self.all[-1].bit


def has_rows(type_: Type) -> bool:
    """Whether a tensor or a sequence could hold any number of rows."""
    return not isinstance(type_, TensorType) or type_.shape is None or type_.shape[:1] == (None,)


def _per_client_atoms(parameter: Type) -> Iterator[Type]:
    parts = (part for part in part_types(parameter) if isinstance(part, FederatedType))
    return (atom for part in parts for atom in part.atoms)


def _has_parts(struct: StructType) -> bool:
    return any(struct.names) or struct.contains(FederatedType)
