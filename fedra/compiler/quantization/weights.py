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


def wide_enough(
    scales: np.ndarray, bias: np.ndarray, scale_in: float, scale_out: float
) -> np.ndarray:
    """Scales for a device, where a channel of tiny weights must still hold its bias in an int32."""
    least = np.maximum(np.abs(bias), scale_out) / scale_in / 2**30
    return np.maximum(scales, least if len(scales) > 1 else least.max()).astype(np.float32)


def steps_of(values: np.ndarray, scales: np.ndarray, axis: int) -> np.ndarray:
    """The nearest multiples of one scale, or of one for each index of `axis`."""
    return np.rint(values.astype(np.float64) / along(scales, axis, values.ndim))


def along(scales: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return scales.reshape([-1 if each == axis else 1 for each in range(rank)])
