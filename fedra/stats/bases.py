"""Finds orthonormal combinations of a design's columns, on the driver, from sums of products.

A model is fitted to those. Products of the raw columns would lose most digits for a column such as
the calendar year, and nearly all for its square. This is the shifted Cholesky QR of Fukaya and
others (2020): a rough first factor makes the columns good enough for an accurate second one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedra.errors import DataError
from fedra.stats.cases import Cases, Sums
from fedra.stats.programs.moments import Products

_SHIFT = 1e-11
# A column adds nothing if less than this is left of its spread, or this of its size.
_LEAST_OF_SPREAD, _LEAST_OF_SIZE = 1e-9, 1e-13


class Basis(NamedTuple):
    """The columns `design[:, kept] @ transform` are orthogonal, with a mean square of 1.

    Attributes:
        kept: The positions of the columns that are no combination of earlier ones.
        centre: Their means.
        spreads: Their standard deviations.
    """

    kept: list[int]
    centre: np.ndarray
    spreads: np.ndarray
    transform: np.ndarray


def basis_of(
    cases: Cases, program: Products, columns: Sequence[str], names: Sequence[str]
) -> Basis:
    """`columns` are those of the table, and `names` those of the design."""
    size = len(names)
    sums = checked_products(cases, program, columns, names, np.zeros(size))
    weight, sizes = sums["weight"], np.sqrt(sums["plain_squares"])
    centre = np.zeros(size)
    if not program.within_clients:
        centre = sums["sums"] / weight
        sums = checked_products(cases, program, columns, names, centre)
    lengths = np.sqrt(np.diag(sums["products"]))
    units = np.where(lengths > 0, lengths, 1)
    correlations = sums["products"] / np.outer(units, units)
    rough = np.linalg.cholesky(correlations + _SHIFT * size * np.eye(size)).T * units
    sums = cases.sums(program, columns, centre=centre, transform=np.linalg.inv(rough))
    # A small matrix whose columns have the same products as a column of ones and the design have.
    ones = sums["sums"][None] / np.sqrt(weight)
    values, vectors = np.linalg.eigh(sums["products"] - ones.T @ ones)
    spread = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T @ rough
    small = np.vstack([np.sqrt(weight) * centre + ones @ rough, spread])
    kept = _independent(small, _LEAST_OF_SPREAD * lengths + _LEAST_OF_SIZE * sizes)
    transform = np.linalg.inv(np.linalg.qr(small[:, kept], "r")) * np.sqrt(weight)
    return Basis(kept, centre[kept], lengths[kept] / np.sqrt(weight), transform)


def checked_products(
    cases: Cases,
    program: Products,
    columns: Sequence[str],
    names: Sequence[str],
    centre: np.ndarray,
) -> Sums:
    sums = cases.sums(program, columns, centre=centre, transform=np.eye(len(names)))
    if sums["bad_weights"] or not sums["weight"] > 0:
        raise DataError("The weights must be finite and not negative, and not all zero.")
    is_bad = (
        sums["not_finite"] > 0 if sums["not_finite"].any() else ~np.isfinite(sums["plain_squares"])
    )
    if is_bad.any():
        raise DataError(
            f"{', '.join(np.array(names)[is_bad])} is not a finite number in some rows, as the "
            "logarithm of 0 is not, or is huge. Change it, or filter those rows out."
        )
    return sums


def _independent(matrix: np.ndarray, tolerances: np.ndarray) -> list[int]:
    kept, directions = [], np.zeros((len(matrix), 0))
    for position, column in enumerate(matrix.T):
        rest = column
        for _ in range(2):  # A second projection removes the rounding errors of the first.
            rest = rest - directions @ (directions.T @ rest)
        if (length := np.linalg.norm(rest)) > tolerances[position]:
            kept.append(position)
            directions = np.column_stack([directions, rest / length])
    return kept
