"""The programs that add up values, their squares and their products.

Each takes centres to subtract first, so that a large mean costs a small spread no precision.
"""

import attrs

from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.stats.programs.base import Description, as_floats, codes_in, floats, one_hot
from fedra.stats.programs.expressions import Design, Expression
from fedra.types import TensorType


@attrs.frozen
class Moments(Description):
    """For each group, the count, the sum and the sum of squares of one column."""

    groups: int

    @property
    def rows(self) -> TensorType:
        return floats(None, 1 + (self.groups > 1))

    @property
    def arguments(self) -> dict[str, TensorType]:
        return {"centres": floats(self.groups)}

    def sums(self, rows: Array, centres: Array) -> dict[str, Array]:
        codes = codes_in(rows, 1, self.groups)
        gaps, members = rows[:, 0] - centres[codes], as_floats(one_hot(codes, self.groups))
        counts = extensions.bincount(codes, self.groups)
        return {"counts": counts, "sums": gaps @ members, "squares": (gaps * gaps) @ members}


@attrs.frozen
class Products(Description):
    """The weighted sums and cross products of `(design - centre) @ transform`.

    Attributes:
        within_clients: Whether each client's own means are subtracted too.
    """

    design: Design
    weight: Expression
    within_clients: bool = False

    @property
    def rows(self) -> TensorType:
        return floats(None, self.design.width)

    @property
    def arguments(self) -> dict[str, TensorType]:
        size = len(self.design)
        return {"centre": floats(size), "transform": floats(size, size)}

    def sums(self, rows: Array, centre: Array, transform: Array) -> dict[str, Array]:
        x, weights = self.design.of(rows), self.weight.of(rows)
        z = (around_own_mean(x) if self.within_clients else x - centre) @ transform
        return {
            "weight": xp.sum(weights),
            "sums": weights @ z,
            "products": (z.T * weights) @ z,
            "plain_squares": weights @ (x * x),
            "not_finite": xp.count_nonzero(~xp.isfinite(x), axis=0),
            "bad_weights": xp.count_nonzero(~(xp.isfinite(weights) & (weights >= 0))),
        }


def around_own_mean(x: Array) -> Array:
    return x - xp.sum(x, axis=0) / as_floats(xp.maximum(extensions.count(x, 0), 1))
