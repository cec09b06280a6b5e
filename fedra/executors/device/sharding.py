"""Decides how many shards fit in the memory of a driver or a worker at the same time."""

import threading

import cachetools

from fedra.formats.aten import graphs
from fedra.formats.effects import ATEN_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.stages import ClientStage
from fedra.types.relations import least_bytes
from fedra.values.columns import Records, longest_batch


def shards_that_fit(stage: ClientStage, clients: Records, most: int, memory: int) -> int:
    """How many shards to run at once, from 1 to `most`.

    The number depends only on shapes, so that a seeded run repeats bit for bit.
    """
    if not stage.is_large:  # The estimate would take longer than the stage.
        return most
    rows = longest_batch(clients)
    leaf_bytes = max((fixed + rows * each for fixed, each in map(_peak, stage.leaves)), default=0)
    # All shards use one copy of the shared values, and one total of the shards that are done.
    room = memory - stage.shared_bytes - stage.state_bytes
    return max(1, min(most, room // max(1, stage.state_bytes + leaf_bytes)))


@cachetools.cached(cachetools.LRUCache(1024), lambda leaf: leaf.digest, threading.Lock())
def _peak(leaf: Leaf) -> tuple[int, int]:
    """The bytes that a leaf needs while it runs: a fixed number, and a number for each row."""
    if leaf.format != TENSORFLOW_FORMAT:
        per_row = graphs.runnable(leaf).bytes_per_row if leaf.format == ATEN_FORMAT else 0
        return 2 * least_bytes(leaf.type_signature.result), per_row
    from fedra.backends.tensorflow import footprint

    return footprint.peak_bytes(leaf.payload)
