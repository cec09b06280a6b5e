"""Chooses the range of a tensor from its histogram, on the driver."""

import functools

import numpy as np

from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.quantization.schemes import Grid, Scheme

# The fractions of the whole range at which to try clipping. The small ones are for far outliers.
_FRACTIONS = np.union1d(np.arange(1, 129) / 128, 2.0 ** np.linspace(-10, -2, 65))
# The count given to a bin that quantizing leaves empty, so that the KL divergence stays finite.
_SMOOTHING = 1e-4


def grid_for(histogram: Histogram, scheme: Scheme) -> Grid:
    low, high = min(histogram.minimum, 0.0), max(histogram.maximum, 0.0)
    if scheme.method == "min_max" or histogram.minimum == histogram.maximum:
        return Grid.covering(low, high, scheme)

    @functools.cache
    def loss(low: float, high: float) -> float:
        # Rounding makes nearly equal losses tie. The narrowest range comes first, so it wins.
        return round(divergence(histogram, Grid.covering(low, high, scheme), scheme.method), 12)

    best = (low, high)
    if scheme.symmetric:
        best = min(((low * s, high * s) for s in _FRACTIONS), key=lambda ends: loss(*ends))
    else:
        for _ in range(2):  # Each pass tunes one end of the range, and then the other.
            best = min(((best[0], high * s) for s in _FRACTIONS), key=lambda ends: loss(*ends))
            best = min(((low * s, best[1]) for s in _FRACTIONS), key=lambda ends: loss(*ends))
    return Grid.covering(*best, scheme)


def divergence(histogram: Histogram, grid: Grid, method: str) -> float:
    """How far the quantized distribution is from the real one.

    Quantizing is taken to spread the values of each level evenly over its occupied bins. Exact
    zeros are left out: they lose nothing, and after a ReLU they would outweigh all the rest.
    """
    edges, counts = histogram.edges, histogram.counts_without_zeros
    occupied = np.flatnonzero(counts)
    left, right = edges[occupied], edges[occupied + 1]
    real = counts[occupied].astype(np.float64)
    is_below = left < grid.low - grid.scale * 0.51
    is_above = right > grid.high + grid.scale * 0.51
    inside = ~(is_below | is_above)
    if not inside.any():
        return np.inf
    steps = np.rint((left + right)[inside] / 2 / grid.scale) + grid.zero_point
    _, level, widths = np.unique(
        steps.clip(grid.least, grid.most), return_inverse=True, return_counts=True
    )
    quantized = (np.bincount(level, real[inside]) / widths)[level]
    clipped, total = np.array([real[is_below].sum(), real[is_above].sum()]), real.sum()
    if method == "total_variation":
        # What is clipped is both missing where it was, and extra at the ends.
        return float(np.abs(real[inside] - quantized).sum() / 2 + clipped.sum()) / total
    # What is clipped counts as lying in the grid's end bins, which the quantized values leave out.
    reference = np.concatenate([clipped[:1], real[inside], clipped[1:]])
    quantized = np.concatenate([[_SMOOTHING], quantized, [_SMOOTHING]])
    gaps = left[inside][0] - grid.low, grid.high - right[inside][-1]
    for end, inner, gap in zip((0, -1), (1, -2), gaps, strict=True):
        if gap < max(grid.scale, edges[1] - edges[0]):
            reference[inner] += reference[end]
            reference[end] = 0
    present = reference > 0
    return float(reference[present] @ np.log(reference[present] / quantized[present])) / total
