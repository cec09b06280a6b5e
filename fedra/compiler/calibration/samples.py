"""Makes up inputs for a model and runs it on them, for the compiler's checks on the driver."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.backends import registry
from fedra.backends.protocol import Cancellation
from fedra.compiler.calibration.histograms import Histogram
from fedra.errors import ExecutionError
from fedra.types import dtypes


def made_up(types: Sequence[Any], seen: Sequence[Histogram | None], rows: int) -> list[np.ndarray]:
    """A tensor of each type. Floats come from their histogram, or from 0 to 1. Integers are 0."""
    random, found = np.random.default_rng(0), []
    for type_, histogram in zip(types, seen, strict=True):
        sizes = enumerate(type_.shape or ())
        shape = [(2 if axis else rows) if size is None else size for axis, size in sizes]
        values = random.random(shape)
        if histogram is not None and histogram.counts.any():
            shares = np.append(0, histogram.counts.cumsum()) / histogram.counts.sum()
            values = np.interp(values, shares, histogram.edges)
        if not dtypes.is_inexact(type_.dtype):
            values = np.zeros(shape)
        found.append(np.asarray(values).astype(type_.dtype))
    return found


def results_of(leaf: Any, arguments: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """What a leaf gives on the engine that it was made for, or None if it cannot run on these."""
    engine = next((b for b in registry.to_backends(None) if not b.why_not(leaf)), None)
    if engine is None:
        return None
    try:
        return list(map(np.asarray, engine.compile(leaf)(arguments, Cancellation())))
    except ExecutionError:
        return None
