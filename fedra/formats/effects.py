"""Finds the effects of a leaf, such as drawing random numbers or reading files.

The driver and each worker work them out from the payload, so neither has to trust the other.
"""

import importlib
import threading
from collections.abc import Mapping

import cachetools

from fedra.ir.leaf import Effect, Leaf

ARRAY_FORMAT = "fedra.array/1"
ATEN_FORMAT = "aten.graph/1"
TENSORFLOW_FORMAT = "tensorflow.graph/1"
STABLEHLO_FORMAT = "stablehlo.module/1"
LITERT_FORMAT = "litert.model/1"
EXECUTORCH_FORMAT = "executorch.program/1"

# For each format, the module with its `effectful_ops(payload)`. A module is imported on first use,
# since it may import a framework.
_INSPECTORS = {
    ARRAY_FORMAT: "fedra.formats.array_graphs",
    ATEN_FORMAT: "fedra.formats.aten.graphs",
    TENSORFLOW_FORMAT: "fedra.formats.tensorflow.graph_defs",
    STABLEHLO_FORMAT: "fedra.formats.stablehlo_modules",
    LITERT_FORMAT: "fedra.formats.litert_models",
    EXECUTORCH_FORMAT: "fedra.formats.executorch_programs",
}


@cachetools.cached(cachetools.LRUCache(4096), key=lambda leaf: leaf.digest, lock=threading.Lock())
def effectful_ops(leaf: Leaf) -> Mapping[str, Effect]:
    """The ops of a leaf that have an effect, however deeply they are nested."""
    if leaf.format not in _INSPECTORS:
        return {name_of_format(leaf.format): Effect.EXTERNAL}
    inspector = importlib.import_module(_INSPECTORS[leaf.format])
    found: Mapping[str, Effect] = inspector.effectful_ops(leaf.payload)
    return found


def is_known(format_: str) -> bool:
    return format_ in _INSPECTORS


def name_of_format(format_: str) -> str:
    """What stands for all the ops of a leaf whose format is not known."""
    return f"the format {format_!r}"


def effects_of(*leaves: Leaf) -> Effect:
    """The union of the effects of all ops in these leaves."""
    effects = Effect.NONE
    for leaf in leaves:
        for effect in effectful_ops(leaf).values():
            effects |= effect
    return effects
