"""A quicker import of TensorFlow, for processes that are Fedra's own."""

import gc
import importlib
import sys
import traceback
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# TensorFlow imports these if it can, and Keras then imports much else. That doubles the time.
_OPTIONAL = ("jax", "keras")


def keep_tensorflow_alone() -> None:
    """Has a later import of TensorFlow leave out Keras and JAX. Other code can import them."""
    if _WITHHOLDER not in sys.meta_path:
        sys.meta_path.insert(0, _WITHHOLDER)


def import_tensorflow_alone() -> Any:
    """Imports it now. The garbage collector then ignores all that the process has made so far."""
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


class _Withholder(MetaPathFinder, Loader):
    """TensorFlow can find them, which `import tensorflow.keras` needs, but cannot load them."""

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
        """Is never reached, but a loader must have it."""


_WITHHOLDER = _Withholder()


def _is_importing_tensorflow() -> bool:
    """On this thread, as another may want JAX at the same time."""
    return any(
        frame.f_globals.get("__name__") == "tensorflow" for frame, _ in traceback.walk_stack(None)
    )
