"""`tff.structure`, of which Fedra has only `update_struct`."""

from typing import Any

from fedra.compat import missing_names
from fedra.errors import TypeCheckError
from fedra.types import containers

__all__ = ["update_struct"]
__getattr__ = missing_names.getattr_for(__name__)


def update_struct(structure: Any, **kwargs: Any) -> Any:
    """A copy of a dict, namedtuple or attrs instance, with other values in some fields."""
    fields: dict[Any, Any] = dict(containers.fields_of(structure) or ())
    if not fields or None in fields:
        raise TypeCheckError(f"update_struct needs named fields, and {structure!r:.80} has none.")
    if unknown := kwargs.keys() - fields.keys():
        raise KeyError(f"There is no field {min(unknown)!r}. The fields are {', '.join(fields)}.")
    return containers.with_elements(structure, list((fields | kwargs).values()))
