"""Makes a value that TensorFlow would refuse an error on the other engines too."""

import weakref
from collections.abc import Sequence
from typing import Any

from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf

_checked_forms: weakref.WeakKeyDictionary[Leaf, Leaf | None] = weakref.WeakKeyDictionary()


def checked_form(leaf: Leaf) -> Leaf | None:
    """The leaf with a status after its results, or None if no value can make it fail."""
    if leaf.format != TENSORFLOW_FORMAT:
        return None
    if leaf not in _checked_forms:
        from fedra.formats.tensorflow import checks

        _checked_forms[leaf] = checks.with_status(leaf)
    return _checked_forms[leaf]


def without_status(results: Sequence[Any]) -> Sequence[Any]:
    """The results of a checked form. Raises an `ExecutionError` if its status is not 0."""
    *own, status = results
    if status:
        from fedra.formats.tensorflow import checks

        raise checks.error_for(int(status))
    return own
