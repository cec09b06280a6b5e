"""Warns of random numbers that Python or NumPy draws while the driver traces a function.

Such a number becomes a constant of the computation. The user may mean that, so it is not an error.
"""

import contextlib
import contextvars
import inspect
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedra.language import keras_seeds
from fedra.language.arguments import name_of
from fedra.language.references import References

_GLOBAL_PYTHON = random.random.__self__  # type: ignore[attr-defined]
_GLOBAL_NUMPY = np.random.random.__self__  # type: ignore[attr-defined]

# For each trace that is open, the generators that it watches, with the state that each had.
_open_traces = contextvars.ContextVar[tuple[dict[Any, Any], ...]]("open_traces", default=())


@contextlib.contextmanager
def warn_of_python_draws(function: Callable[..., Any], advice: str) -> Iterator[None]:
    """Warns if the block advances a global generator, or one that `function`'s code refers to."""
    search = References(function)
    states = {each: _state_of(each) for each in (_GLOBAL_PYTHON, _GLOBAL_NUMPY, *search.generators)}
    keras_objects, enclosing = keras_seeds.count_named_objects(), _open_traces.get()
    token = _open_traces.set((*enclosing, states))
    try:
        yield
    finally:
        _open_traces.reset(token)
    used = {generator for generator, state in states.items() if _state_of(generator) != state}
    for outer, generator in itertools.product(enclosing, used):
        if outer.get(generator) == states[generator]:
            outer[generator] = _state_of(generator)  # One warning for a draw is enough.
    made_keras_objects = keras_seeds.count_named_objects() != keras_objects
    if made_keras_objects and _GLOBAL_PYTHON not in search.generators:
        used.discard(_GLOBAL_PYTHON)  # A new Keras layer takes its seeds from it.
    if used or search.uses_system_entropy:
        code = getattr(inspect.unwrap(function), "__code__", None)
        location = (code.co_filename, code.co_firstlineno) if code else (name_of(function), 0)
        warnings.warn_explicit(
            f"{name_of(function)} draws random numbers with Python or NumPy, which run only once, "
            f"while it is traced. Every client and every call gets the same numbers. {advice} "
            "If you mean them as constants, draw them outside the function.",
            UserWarning,
            *location,
        )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _comparable(generator.get_state(False) if is_legacy else generator.bit_generator.state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
