"""Rounds weights to a symmetric grid with a scale per tensor, channel or tile, on the driver."""

import math
from collections.abc import Sequence

import numpy as np

from fedra.compiler.quantization.schemes import Quantize


def rounded(
    weights: np.ndarray, output_axes: Sequence[int], quantize: Quantize
) -> tuple[np.ndarray, np.ndarray]:
    """The rounded weights, and their scales: a scalar, a vector, or a matrix of tiles."""
    assert quantize.weight_bits is not None
    last = range(-len(output_axes), 0)
    moved = np.moveaxis(weights, output_axes, last)
    columns = math.prod(weights.shape[axis] for axis in output_axes)
    matrix = moved.reshape(-1, columns)
    tile = quantize.tile or (len(matrix), columns if quantize.weight_scales == "tensor" else 1)
    largest = np.abs(matrix)
    for axis, size in enumerate(tile):
        largest = np.maximum.reduceat(largest, np.arange(0, matrix.shape[axis], size), axis)
    scales = largest / np.float32(2 ** (quantize.weight_bits - 1) - 1)
    rows_of, columns_of = (np.arange(n) // size for n, size in zip(matrix.shape, tile, strict=True))
    scale_per_weight = scales[np.ix_(rows_of, columns_of)]
    on_grid = (
        np.rint(matrix / np.where(scale_per_weight > 0, scale_per_weight, 1)) * scale_per_weight
    )
    shaped = {"tensor": scales[0, 0], "channel": scales[0], "tile": scales}[quantize.weight_scales]
    return np.moveaxis(on_grid.reshape(moved.shape), last, output_axes), np.asarray(shaped)
