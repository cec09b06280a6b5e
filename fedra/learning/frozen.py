"""A large frozen base, which all the states of a run share, and which is hashed and sent once."""

from collections.abc import Collection

from fedra.data import sealing
from fedra.learning.model import Weights

_LARGE_BASE_BYTES = 2**20


def with_lasting_base(weights: Weights, moving: Collection[int]) -> Weights:
    """Seals the frozen weights for good, if they are large. `moving` says which are not frozen."""
    frozen = {at: x for at, x in enumerate(weights.non_trainable) if at not in moving}
    if sum(getattr(x, "nbytes", 0) for x in frozen.values()) < _LARGE_BASE_BYTES:
        return weights
    kept = {at: sealing.lasting(x) for at, x in frozen.items()}
    non_trainable = tuple(kept.get(at, x) for at, x in enumerate(weights.non_trainable))
    return Weights(weights.trainable, non_trainable)
