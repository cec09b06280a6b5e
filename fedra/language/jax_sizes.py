"""Refuses Python code that branches on a symbolic size, while the driver traces a JAX leaf.

JAX answers `size == 1` with False and `bool(size % 2)` with True, though it does not know. Its own
code is written for that, but other code would be recorded with the wrong branch for some sizes.
"""

import contextlib
import contextvars
import numbers
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import export
from jax._src.export.shape_poly import _DimExpr
from jax.errors import InconclusiveDimensionOperation

from fedra.errors import TypeCheckError

# These compare sizes to check shapes, or to take a shortcut that gives the same result.
_WRITTEN_FOR_SYMBOLS = frozenset(
    {"chex", "einops", "equinox", "fedra", "flax", "jax", "jaxlib", "numpy", "opt_einsum", "optax"}
)
_ADVICE = (
    "An unknown size, such as that of a batch, differs from call to call, so Python cannot branch "
    "on it. Choose with jnp.where or jax.lax.cond, on an array such as jnp.asarray(x.shape[0])."
)

_is_watching = contextvars.ContextVar("is watching sizes", default=False)
_is_surely_equal = _DimExpr.__eq__


@contextlib.contextmanager
def refusing_guesses() -> Iterator[None]:
    """A block in which a question about a symbolic size is answered rightly, or else is refused."""
    token = _is_watching.set(True)
    try:
        yield
    except InconclusiveDimensionOperation as error:
        error.add_note(_ADVICE)
        raise
    finally:
        _is_watching.reset(token)


def _equals(size: Any, other: Any) -> bool:
    """Call this straight from a special method, as it looks two frames up for who asks."""
    if _is_surely_equal(size, other):
        return True
    if _is_watching.get() and _may_equal(size, other, sys._getframe(2)):
        raise TypeCheckError(f"The code asks whether the size {size} is {other}. {_ADVICE}")
    return False


def _may_equal(size: Any, other: Any, asker: Any) -> bool:
    package = asker.f_globals.get("__name__", "").partition(".")[0]
    if package in _WRITTEN_FOR_SYMBOLS or package in sys.stdlib_module_names:
        return False
    if not (export.is_symbolic_dim(other) or isinstance(other, numbers.Integral)):
        return isinstance(other, numbers.Real | np.ndarray | jax.Array)
    for is_apart in (size.__gt__, size.__lt__):
        with contextlib.suppress(InconclusiveDimensionOperation):
            if is_apart(other):
                return False
    return True


# Outside `refusing_guesses`, these give the answers that JAX's own methods give.
_DimExpr.__eq__ = lambda size, other: _equals(size, other)  # noqa: PLW0108 - it adds a frame
_DimExpr.__ne__ = lambda size, other: not _equals(size, other)
_DimExpr.__bool__ = lambda size: not _equals(size, 0)
