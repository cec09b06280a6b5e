"""The value that a function under one of TFF's decorators gets for a struct without a container.

Fedra's own decorators give a dict, so `low, high = pair` would give the names of its fields. TFF
gives their values.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import attrs

from fedra.language.arguments import Arguments
from fedra.language.front_ends import FrontEndTracer
from fedra.language.tracing import Closure
from fedra.types import containers


class _Struct(containers.NamedElements):
    """A tuple with names, which also has the methods of a dict that read it.

    Its `_fields` and its constructor are a namedtuple's, so `tf.nest`, `tf.function` and JAX keep
    its names.
    """

    __slots__ = ()

    def __new__(cls, *values: Any) -> Self:
        return super().__new__(cls, values)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def keys(self) -> tuple[str | None, ...]:
        return self._names

    def values(self) -> tuple[Any, ...]:
        return tuple(self)

    def items(self) -> Iterator[tuple[str | None, Any]]:
        return zip(self._names, self, strict=True)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 - this is `get`


@functools.lru_cache
def _struct_class(names: tuple[str, ...]) -> type:
    # A field hides a method of the same name, such as a tuple's `count`.
    fields = {x: property(operator.itemgetter(x)) for x in names if not x.startswith("_")}
    return type(
        "Struct", (_Struct,), {**fields, "_names": names, "_fields": names, "__slots__": ()}
    )


class TracerWithStructs(FrontEndTracer):
    """Traces a leaf whose function gets such a struct in place of each `Record`."""

    def __call__(self, function: Callable[..., Any], arguments: Arguments) -> Closure:
        return super().__call__(function, _WithStructs(**attrs.asdict(arguments, recurse=False)))


class _WithStructs(Arguments):
    def invoke(
        self,
        function: Callable[..., Any],
        values: Sequence[Any],
        through: Callable[..., Any] | None = None,
    ) -> Any:
        return super().invoke(function, list(map(_converted, values)), through)


def _converted(value: Any) -> Any:
    fields = containers.fields_of(value)
    if fields is None:
        return value
    parts = [_converted(part) for _, part in fields]
    if isinstance(value, containers.Record):
        return _struct_class(tuple(value))(*parts)
    if all(new is old for new, (_, old) in zip(parts, fields, strict=True)):
        return value
    return containers.with_elements(value, parts)
