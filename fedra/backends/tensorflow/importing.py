"""A quicker import of TensorFlow, for processes that are Fedra's own."""

import importlib
import sys
from typing import Any, cast

# TensorFlow imports these if it can, and Keras then imports much else. That doubles the time.
_OPTIONAL = ("jax", "keras")


def import_tensorflow_alone() -> Any:
    """Call it while no other thread imports. Keras and JAX can still be imported afterwards."""
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden, cast("Any", None)))
    try:
        return importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
