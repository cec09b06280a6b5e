"""Remembers the types that are derived anew for each call, on a driver or a worker."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fedra.types.core import Type

_Function = TypeVar("_Function", bound=Callable[..., Type])

_RESULTS_KEPT = 1024


def cached_by_types(function: _Function) -> _Function:
    """Caches a function from types, and other hashable arguments by position, to a type.

    Equal types may have different Python containers, so those are part of the cache's key.
    """

    @functools.lru_cache(_RESULTS_KEPT)
    def cached(arguments: tuple[Any, ...], _containers: object) -> Type:
        return function(*arguments)

    @functools.wraps(function)
    def call(*arguments: Any) -> Type:
        return cached(arguments, tuple([x.containers for x in arguments if isinstance(x, Type)]))

    return cast("_Function", call)
