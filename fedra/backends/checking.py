"""Makes other engines refuse the values that TensorFlow would refuse, on a driver or a worker.

An index out of range is an example. The *checked form* of a leaf returns one more result, a status,
which is 0 if all is well.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf

_checked_forms: weakref.WeakKeyDictionary[Leaf, Leaf | None] = weakref.WeakKeyDictionary()


def checked_form(leaf: Leaf) -> Leaf | None:
    """The checked form of a leaf, or None if no value can make the leaf fail."""
    if leaf.format != TENSORFLOW_FORMAT:
        return None
    if leaf not in _checked_forms:
        from fedra.formats.tensorflow import checks

        _checked_forms[leaf] = checks.with_status(leaf)
    return _checked_forms[leaf]


def without_status(results: Sequence[Any]) -> Sequence[Any]:
    """Drops the status from a checked form's results. Raises `ExecutionError` if it is not 0."""
    *own, status = results
    if status:
        from fedra.formats.tensorflow import checks

        raise checks.error_for(int(status))
    return own
