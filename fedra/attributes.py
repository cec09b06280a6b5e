"""Helpers for the attributes of frozen classes, used throughout Fedra."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

__all__ = ["as_tuple", "cached_property"]


if TYPE_CHECKING:
    from functools import cached_property

    def as_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
        """The converter `tuple`, with a signature that mypy can use."""

else:
    as_tuple = tuple

    class cached_property:  # noqa: N801
        """A version of `functools.cached_property` that takes no lock.

        Before Python 3.12, the standard one locks the whole class while it computes, so two
        threads that walk nested types from different ends can deadlock.
        """

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute
            self.__doc__ = compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
