"""Views that are bound to a declared type, and the functions by which executors resolve them."""

from __future__ import annotations

import json
from collections.abc import Mapping

import attrs
import numpy as np

from fedra.attributes import cached_property
from fedra.data import views
from fedra.data.arrangement import arrange, row_type
from fedra.data.site_functions.base import ANSWER, Reach, Reveals, SiteFunction
from fedra.data.tables.lazy_table import LazyTable
from fedra.data.tables.table import Projection, Table
from fedra.data.views import Arrangement, Choice, View
from fedra.errors import DataError, TypeCheckError
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, Type, to_type
from fedra.types.caching import cached_by_types
from fedra.types.dtypes import to_dtype
from fedra.values.clients import Clients
from fedra.values.value import Value

POSITIONS = to_type("int64[?]")
_CENSUS = FunctionType(None, "<count=int64,marks=uint64[?]>")


@attrs.frozen(eq=False)
class ResidentView:
    """Clients of a projection that executors keep between calls. It stands in for `Clients`."""

    base: Projection
    positions: np.ndarray
    arrangement: Arrangement
    member: Type

    @classmethod
    def of_table(
        cls, table: Table, positions: np.ndarray, view: View, row: Type, member: Type, where: str
    ) -> ResidentView:
        try:
            base = table.project(view.preparation, row)
        except TypeCheckError as error:
            message = f"{where} should be {member} at each client. {error.message}"
            raise TypeCheckError(message, detail=error.detail) from None
        return cls(base, positions, view.arrangement, member)

    @property
    def ids(self) -> np.ndarray:
        return self.base.clients.ids[self.positions]

    @property
    def row_counts(self) -> np.ndarray:
        """How many different rows each client has in one epoch, or in its fewest steps."""
        counts, size = self.base.row_counts[self.positions], self.arrangement.batch_size
        if size and self.arrangement.steps:
            counts = np.minimum(counts, min(size * self.arrangement.steps[0], 2**62))
        return counts // size * size if size and self.arrangement.drop_remainder else counts

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, cut: slice) -> ResidentView:
        return attrs.evolve(self, positions=self.positions[cut])

    def resolve(self) -> Clients:
        return arrange(self.base.clients.take(self.positions), self.arrangement, self.member)

    def pack(self, member: Type) -> list[np.ndarray]:
        return self.resolve().pack(member)


@attrs.frozen(eq=False)
class LazyView:
    """Clients of the driver whose rows are not loaded yet. It stands in for `Clients`."""

    table: LazyTable
    positions: np.ndarray
    view: View
    row: Type
    member: Type
    where: str

    @property
    def ids(self) -> np.ndarray:
        return self.table.ids[self.positions]

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, cut: slice) -> LazyView:
        return attrs.evolve(self, positions=self.positions[cut])

    def count_in_wave(self, most: int) -> int:
        return self.table.count_in_wave(self.positions[:most])

    def loaded(self) -> ResidentView:
        table, positions = self.table.take(self.positions), np.arange(len(self))
        return ResidentView.of_table(table, positions, self.view, self.row, self.member, self.where)

    def resolve(self) -> Clients:
        return self.loaded().resolve()

    def pack(self, member: Type) -> list[np.ndarray]:
        return self.resolve().pack(member)


@attrs.frozen(slots=False)
class Arrange(SiteFunction):
    """The function from a share of a projection, and positions in it, to a cohort's values."""

    reach = Reach.NOTHING
    reveals = Reveals.NOTHING

    base: Type
    arrangement: Arrangement
    member: Type

    @property
    def type_signature(self) -> FunctionType:
        return _arranging_type(self.base, self.member)

    def apply(self, argument: Value) -> Value:
        base, positions = argument.parts
        cohort = ResidentView(Projection(self.base, base), positions, self.arrangement, self.member)
        return Value(self.type_signature.result, [cohort])


@attrs.frozen(slots=False)
class HeldView(SiteFunction):
    """A view of data that workers hold. It stands in for `Clients`, and a worker can call it."""

    reveals = Reveals.ROWS

    name: str
    view: View
    member: Type

    @cached_property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, FederatedType(self.member, CLIENTS))

    def locate(self, datasets: Mapping[str, Table]) -> ResidentView:
        table = table_named(self.name, datasets)
        row = row_type(self.member, self.view.arrangement, f"Dataset {self.name!r}")
        base = table.project(self.view.preparation, row)
        return ResidentView(
            base, _chosen(table, self.view.choices), self.view.arrangement, self.member
        )

    def read(self, datasets: Mapping[str, Table]) -> Value:
        return Value(self.type_signature.result, [self.locate(datasets)])

    def pack(self, member: Type) -> list[np.ndarray]:
        raise DataError(
            f"The dataset {self.name!r} stays at its workers. It cannot be read or stored."
        )


@attrs.frozen(slots=False)
class Census(SiteFunction):
    """What a worker must tell the driver so that a choice can span all workers.

    That is how many clients the earlier `choices` leave, and for a `pending` sample the lowest
    numbers that they draw, or for a pending subset which of its ids are among them.
    """

    reveals = Reveals.COUNTS

    name: str
    choices: tuple[Choice, ...]
    pending: views.Sample | views.Subset | None

    @property
    def type_signature(self) -> FunctionType:
        return _CENSUS

    def read(self, datasets: Mapping[str, Table]) -> Value:
        table = table_named(self.name, datasets)
        positions = _chosen(table, self.choices)
        marks = np.empty(0, np.uint64)
        if isinstance(self.pending, views.Sample):
            marks = table.draws(table.choose(positions, self.pending), self.pending.seed)
        elif isinstance(self.pending, views.Subset):
            marks = np.flatnonzero(table.locate(positions, self.pending) >= 0).astype(np.uint64)
        return Value(_CENSUS.result, [np.array(len(positions), np.int64), marks])


@attrs.frozen(slots=False)
class DescribeRows(SiteFunction):
    """Gives the notation for the type that a prepared row has, with no conversion.

    Attributes:
        empty: The dtype to give a column that has no value at this site.
    """

    reveals = Reveals.COLUMN_TYPES

    name: str
    preparation: views.Preparation
    empty: str = "str"

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, ANSWER)

    def read(self, datasets: Mapping[str, Table]) -> Value:
        row = table_named(self.name, datasets).row_type(self.preparation, to_dtype(self.empty))
        return Value(ANSWER, [np.array(str(row).encode(), object)])


@attrs.frozen(slots=False)
class DescribeColumns(SiteFunction):
    """Gives a table's schema as JSON, which is what `fedra status` shows too."""

    reveals = Reveals.COLUMN_TYPES

    name: str

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, ANSWER)

    def read(self, datasets: Mapping[str, Table]) -> Value:
        schema = json.dumps(table_named(self.name, datasets).schema)
        return Value(ANSWER, [np.array(schema.encode(), object)])


def table_named(name: str, datasets: Mapping[str, Table]) -> Table:
    if name not in datasets:
        served = f"It serves {', '.join(map(repr, datasets))}." if datasets else "It serves none."
        raise DataError(
            f"There is no held dataset {name!r} here. {served} Connect to workers that were "
            f"started with --data {name}=FILE, give on_ray() its files, or pass ClientData."
        )
    return datasets[name]


@cached_by_types
def _arranging_type(base: Type, member: Type) -> FunctionType:
    return FunctionType(StructType([base, POSITIONS]), FederatedType(member, CLIENTS))


def _chosen(table: Table, choices: tuple[Choice, ...]) -> np.ndarray:
    positions = np.arange(len(table.ids))
    for choice in choices:
        # A client that came twice would count twice towards a site's thresholds.
        if isinstance(choice, views.Subset) and len(set(choice.ids)) < len(choice.ids):
            raise DataError("A subset names a client twice.")
        positions = table.choose(positions, choice)
    return positions
