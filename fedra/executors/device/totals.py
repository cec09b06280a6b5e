"""Merges large partial aggregates in place, on a driver or a worker.

Running the stage's `merge` on them would need memory for a third copy.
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
    return stage.state_bytes >= LARGE_MODEL_BYTES and all(fold.combiner for fold in stage.folds)


def own_copy(partial: Sequence[Any]) -> list[np.ndarray]:
    """A writeable copy to start a total from, when others may hold the same partial aggregates."""
    return list(map(arrays.writeable_copy, on_host(partial)))


def merged_in_place(
    total: Sequence[Any], partial: Sequence[Any], stage: ClientStage
) -> list[np.ndarray]:
    """Exactly what the stage's `merge` gives, written over `total` if that is writeable."""
    combiners = (str(fold.combiner) for fold in stage.folds for _ in fold.outputs)
    merged = [lane if lane.flags.writeable else arrays.writeable_copy(lane) for lane in total]
    with np.errstate(all="ignore"):
        for combiner, target, lane in zip(combiners, merged, on_host(partial), strict=True):
            _COMBINATIONS[combiner](target, lane, out=target)
    return merged
