"""What a view needs from the computation that `map` is given, on the driver.

The computation never goes to a worker by itself. It becomes part of each program that the view is
passed to, which `language.row_maps` does.
"""

import abc
from collections.abc import Iterator
from typing import Any

from fedra.types import Type


class RowFunction(abc.ABC):
    """The base class of computations, as this package sees them."""

    @abc.abstractmethod
    def _type_to_map(self, rows: Type) -> Type:
        """The type in which it takes rows that have this type by themselves."""

    @abc.abstractmethod
    def _map_rows(self, seed: Any, number: Any, rows: Any) -> Any:
        """Traces a call on some rows. `number` tells it from the view's other maps."""

    @abc.abstractmethod
    def _type_after_map(self, rows: Type) -> Type:
        """The type of its result for a batch, or for all of a client's rows."""

    @abc.abstractmethod
    def _values_of(self, mapped: Any) -> Iterator[Any]:
        """Computes each client's value, for a view whose last map is this computation."""
