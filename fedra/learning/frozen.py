"""A model's frozen weights, called its base, as the driver holds them.

A large base is sealed as lasting (see `fedra.values.sealing`). All states then share it, and it is
hashed, sent and saved only once. Weights are identified by their positions among the non-trainable
ones, and `moving` has the positions of those that training changes.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedra.learning.model import Weights
from fedra.values import sealing
from fedra.values.conversion import to_value
from fedra.values.digests import digest_of

_LARGE_BASE_BYTES = 2**20


def with_lasting_base(weights: Weights, moving: Collection[int]) -> Weights:
    """The same weights, with the base sealed as lasting if it is large."""
    base = _base(weights, moving)
    if sum(getattr(weight, "nbytes", 0) for weight in base.values()) < _LARGE_BASE_BYTES:
        return weights
    return replaced(weights, {at: sealing.lasting(weight) for at, weight in base.items()})


def lasting_base(weights: Weights) -> dict[int, np.ndarray]:
    """The weights that are sealed as lasting, by position."""
    seals = enumerate(map(sealing.seal_of, weights.non_trainable))
    return {at: weights.non_trainable[at] for at, seal in seals if seal and seal.is_lasting}


def digest_of_base(weights: Weights, moving: Collection[int]) -> str:
    return digest_of_weights(_base(weights, moving))


def digest_of_weights(weights: Mapping[int, Any]) -> str:
    """A digest of weights by position. A sealed weight is hashed only the first time."""
    return digest_of(*(f"{at} {to_value(weight).digest}" for at, weight in weights.items()))


def replaced(weights: Weights, others: Mapping[int, Any]) -> Weights:
    """The weights, with the non-trainable ones at some positions replaced by `others`."""
    non_trainable = (others.get(at, weight) for at, weight in enumerate(weights.non_trainable))
    return Weights(weights.trainable, tuple(non_trainable))


def _base(weights: Weights, moving: Collection[int]) -> dict[int, Any]:
    return {at: weight for at, weight in enumerate(weights.non_trainable) if at not in moving}
