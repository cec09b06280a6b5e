"""Lowers leaves to StableHLO with static shapes, for XLA and IREE, on a driver or a worker.

Each leaf is lowered by the framework that made it, and no other framework is imported.
"""

from collections.abc import Sequence

from fedra.formats import stablehlo_modules
from fedra.formats.effects import STABLEHLO_FORMAT
from fedra.ir.leaf import Leaf
from fedra.types import TensorType


def lower_leaf(leaf: Leaf, inputs: Sequence[TensorType]) -> str:
    """The text of a module whose `main` is a TensorFlow or StableHLO leaf, on these inputs."""
    if leaf.format == STABLEHLO_FORMAT:
        return stablehlo_modules.with_static_shapes(leaf.payload, inputs)
    from fedra.backends.tensorflow import lowering

    return lowering.lower(leaf, inputs)
