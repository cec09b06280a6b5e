"""Keeps `tf.nest` from taking a type apart, so that it can map over containers of types.

TensorFlow treats an object as a container if its class has attrs's list of fields, and it has no
way to opt out. So the type classes show that list only to attrs itself, which `evolve` needs.
"""

import sys
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


class _FieldsForAttrsOnly:
    def __init__(self, fields: Any) -> None:
        self._fields = fields

    def __get__(self, instance: object, owner: type) -> Any:
        if sys._getframe(1).f_globals.get("__package__") not in ("attr", "attrs"):
            raise AttributeError("__attrs_attrs__")
        return self._fields


def opaque_to_nest(cls: _Class) -> _Class:
    """Decorates an attrs class, whose instances `tf.nest` then takes for single values."""
    cls.__attrs_attrs__ = _FieldsForAttrsOnly(vars(cls)["__attrs_attrs__"])  # type: ignore[attr-defined]
    return cls
