"""Imports large modules with the garbage collector paused, on drivers and workers alike.

A framework's import makes hundreds of thousands of lasting objects. The collector would go through
them all several times, which takes a third of the import's time and frees next to nothing.
"""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

# Python 3.12 freezes a few hundred objects itself. More than this were frozen on purpose.
_FEW_FROZEN = 1000


def import_module(name: str) -> ModuleType:
    """Like the function of `importlib`, but quicker for a module's first import."""
    with contextlib.nullcontext() if name in sys.modules else collector_paused():
        return importlib.import_module(name)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A block without collections, after which only a full collection visits its objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if was_enabled and gc.get_freeze_count() < _FEW_FROZEN:
            # Together, these move every object to the oldest generation without visiting any.
            gc.freeze()
            gc.unfreeze()
    finally:
        if was_enabled:
            gc.enable()
