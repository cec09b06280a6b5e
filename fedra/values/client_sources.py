"""What can stand for a `{T}@CLIENTS` argument, besides a list."""

import abc
from typing import Any

from fedra.types import Type


class ClientSource(abc.ABC):
    @abc.abstractmethod
    def _bind(self, member: Type, where: str) -> Any:
        """The part of a `Value` that gives each client a `member`."""
