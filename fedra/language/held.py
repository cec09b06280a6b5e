"""Data that stays at the workers."""

from typing import Self

from fedra.data.arrangement import member_type, row_type
from fedra.data.bound import DescribeRows, HeldView
from fedra.data.viewable import Viewable
from fedra.data.views import View
from fedra.errors import DataError
from fedra.language import calling
from fedra.types import CLIENTS, FederatedType, Type, to_type
from fedra.types.relations import promoted


class HeldData(Viewable):
    """A lazy view of a dataset that workers serve. `held` makes one."""

    def __init__(self, name: str, view: View) -> None:
        self._name = name
        self._view = view

    @property
    def type_signature(self) -> FederatedType:
        """The type that the data has when none is declared, as the current workers tell it."""
        question = DescribeRows(self._name, self._view.preparation)
        rows = list(
            map(to_type, dict.fromkeys(calling.ask_workers(repr(self), lambda _: question)))
        )
        row = promoted(rows)
        if row is None:
            raise DataError(
                f"The workers' rows of {self._name!r} differ: {' and '.join(map(str, rows))}. "
                "Select the columns that all have, or declare a type."
            )
        return FederatedType(member_type(row, self._view.arrangement), CLIENTS)

    def _bind(self, member: Type, where: str) -> HeldView:
        row_type(member, self._view.arrangement, where)
        return HeldView(self._name, self._view, member)

    def _with_view(self, view: View) -> Self:
        return type(self)(self._name, view)

    def __repr__(self) -> str:
        return f"held({self._name!r})"


def held(name: str) -> HeldData:
    """The dataset that workers serve with `--data NAME=FILE`, as a client-placed value."""
    if not isinstance(name, str) or not name:
        raise DataError(f"held() takes the name of a dataset, not {name!r}.")
    return HeldData(name, View())
