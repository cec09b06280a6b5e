"""The base class of what a user may pass for a `{T}@CLIENTS` argument in place of a list."""

import abc
from typing import Any

from fedra.types import Type


class ClientSource(abc.ABC):
    """A source of one value for each client on the driver, such as `ClientData`."""

    @abc.abstractmethod
    def _bind(self, member: Type, where: str) -> Any:
        """The part of a `Value` in which each client has a value of type `member`.

        `where` is what an error calls the argument.
        """
