"""Merges partial aggregates that are sums, minima or maxima, on a driver or a worker.

Running the stage's `merge` takes longer than the arithmetic for small ones, and needs memory for a
third copy of large ones.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.ir.operators import LARGE_MODEL_BYTES
from fedra.planner.stages import ClientStage
from fedra.values import arrays
from fedra.values.device_arrays import on_host

_COMBINATIONS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def is_merged_in_place(stage: ClientStage) -> bool:
    return stage.state_bytes >= LARGE_MODEL_BYTES and all(stage.combiners)


def own_copy(partial: Sequence[Any]) -> list[np.ndarray]:
    """A writeable copy to start a total from, when others may hold the same partial aggregates."""
    return list(map(arrays.writeable_copy, on_host(partial)))


def merged(total: Sequence[Any], partial: Sequence[Any], stage: ClientStage) -> list[np.ndarray]:
    """Exactly what the stage's `merge` gives. A large `total` is written over, if it can be."""
    targets: Sequence[Any] = [None] * len(total)
    if is_merged_in_place(stage):
        total = targets = [x if x.flags.writeable else arrays.writeable_copy(x) for x in total]
    lanes = zip(map(str, stage.combiners), total, on_host(partial), targets, strict=True)
    with np.errstate(all="ignore"):
        return [np.asarray(_COMBINATIONS[how](x, y, out=out)) for how, x, y, out in lanes]
