"""Data that stays at the workers."""

from typing import Self

from fedra.data.arrangement import row_type
from fedra.data.bound import HeldView
from fedra.data.viewable import Viewable
from fedra.data.views import View
from fedra.errors import DataError, TypeCheckError
from fedra.types import Type


class HeldData(Viewable):
    """A lazy view of a dataset that workers serve. `held` makes one."""

    def __init__(self, name: str, view: View) -> None:
        self._name = name
        self._view = view

    @property
    def type_signature(self) -> Type:
        raise TypeCheckError(
            f"Only the workers know the type of the dataset {self._name!r}. Declare the type that "
            "the computation needs; `fedra status` shows what a worker has."
        )

    def _bind(self, member: Type, where: str) -> HeldView:
        row_type(member, self._view.arrangement, where)
        return HeldView(self._name, self._view, member)

    def _with_view(self, view: View) -> Self:
        return type(self)(self._name, view)

    def __repr__(self) -> str:
        return f"<held dataset {self._name!r}>"


def held(name: str) -> HeldData:
    """The dataset that workers serve with `--data NAME=FILE`, as a client-placed value."""
    if not isinstance(name, str) or not name:
        raise DataError(f"held() takes the name of a dataset, not {name!r}.")
    return HeldData(name, View())
