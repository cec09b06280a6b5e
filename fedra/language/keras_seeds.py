"""Looks into how Keras seeds its random draws, while the driver traces a leaf.

Keras has no public interface for this, so all that tracing uses of its internals is here.
"""

import collections
import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

_GLOBAL_GENERATOR = "global_seed_generator"
_NAME_COUNTS = "object_name_uids"


def count_named_objects() -> int:
    """How many layers, metrics and generators Keras has named on this thread."""
    return sum((_global_attribute(_NAME_COUNTS) or {}).values())


@contextlib.contextmanager
def naming_afresh() -> Iterator[None]:
    """Has Keras name what the block makes as in a new process: `auc`, and not `auc_1`."""
    before, within = _global_attribute(_NAME_COUNTS) or {}, collections.defaultdict[str, int](int)
    _global_state().set_global_attribute(_NAME_COUNTS, within)
    try:
        yield
    finally:
        for name, count in before.items():
            within[name] += count


def is_making_seeded_generator() -> bool:
    """Whether the caller runs within the constructor of a `SeedGenerator` that was given a seed."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__init__")
    generator = sys.modules["keras"].random.SeedGenerator
    return any(isinstance(owner, generator) and owner._initial_seed is not None for owner in owners)


@contextlib.contextmanager
def restoring_global_generator() -> Iterator[None]:
    """Discards a global seed generator that Keras makes within the block.

    Keras makes that generator on first use, and one made within a trace works nowhere else.
    """
    before = _global_attribute(_GLOBAL_GENERATOR)
    try:
        yield
    finally:
        if _global_attribute(_GLOBAL_GENERATOR) is not before:
            _global_state().set_global_attribute(_GLOBAL_GENERATOR, before)


def _global_attribute(name: str) -> Any:
    state = _global_state()
    return None if state is None else state.get_global_attribute(name)


def _global_state() -> Any:
    """Keras's module of global state, or None if the user has not imported Keras."""
    return sys.modules.get("keras.src.backend.common.global_state")
