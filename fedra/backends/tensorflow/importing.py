"""Imports TensorFlow without Keras and JAX, which halves the time that it takes.

Only processes that are Fedra's own do this: the command line, workers and their children.
TensorFlow has no setting for it, so an import hook refuses those two while TensorFlow is being
imported. That depends on TensorFlow treating them as optional, so pyproject.toml bounds its
version, and tests/backends/tensorflow/test_importing.py checks it.
"""

import gc
import importlib
import sys
import traceback
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# TensorFlow imports these if it can, and Keras then imports much else.
_OPTIONAL = ("jax", "keras")


def keep_tensorflow_alone() -> None:
    """Makes a later import of TensorFlow skip Keras and JAX. Other code can still import them."""
    if _BLOCKER not in sys.meta_path:
        sys.meta_path.insert(0, _BLOCKER)


def import_tensorflow_alone() -> Any:
    """Imports TensorFlow now, without Keras and JAX.

    Afterwards, the garbage collector ignores all the objects that the process has made so far.
    """
    if "tensorflow" not in sys.modules:
        keep_tensorflow_alone()
        # The import makes half a million lasting objects, which each full collection would visit.
        gc.disable()
        try:
            importlib.import_module("tensorflow")
            gc.freeze()
        finally:
            gc.enable()
    return importlib.import_module("tensorflow")


class _ImportBlocker(MetaPathFinder, Loader):
    """An import hook that lets TensorFlow find Keras and JAX, but not load them.

    They must still be found, or a later `import tensorflow.keras` would fail.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _OPTIONAL or not _is_importing_tensorflow():
            return None
        if spec := PathFinder.find_spec(fullname):
            spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise ImportError(f"{spec.name} is left out while TensorFlow is imported.")

    def exec_module(self, module: ModuleType) -> None:
        """This is never reached, but a loader must have it."""


_BLOCKER = _ImportBlocker()


def _is_importing_tensorflow() -> bool:
    """Whether this thread is importing TensorFlow. Another thread may want JAX at the same time."""
    return any(
        frame.f_globals.get("__name__") == "tensorflow" for frame, _ in traceback.walk_stack(None)
    )
