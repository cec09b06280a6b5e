"""Lets the programs of `fd.stats` run at a worker without approval, within the site's thresholds.

A refusal names the rule. It never says which cell broke it, or by how much.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.data.site_functions.dataset_views import ResidentView
from fedra.data.views import Arrangement, View
from fedra.errors import FedraError, RefusedError
from fedra.planner.plans import plan_for
from fedra.planner.stages import ClientStage
from fedra.stats.programs import notation, program_of
from fedra.stats.programs.base import Description
from fedra.stats.programs.exposure import CHECKABLE, Exposure, exposure_of
from fedra.stats.programs.secure import BOUND
from fedra.values import arrays
from fedra.values.columns import Sliced
from fedra.worker import subsets
from fedra.worker.ledger import Ledger
from fedra.worker.policy import Thresholds

# At a leverage of 1, some combination of a model's sums is exactly one row's.
_MOST_LEVERAGE = 0.9


@functools.lru_cache(maxsize=256)
def description_of(text: str, digest: str) -> Description | None:
    """What a text describes, if the program that this worker builds from it has the digest."""
    if (found := notation.from_text(text)) is None:
        return None
    description, is_secure = found
    try:
        built = program_of(description, is_secure=is_secure)
    except (FedraError, ValueError, TypeError, IndexError, OverflowError, RecursionError):
        return None
    return description if built.definition.digest == digest else None


def require_checkable(description: Description, view: View) -> None:
    """Refuses what tells rows apart in ways that no threshold sees."""
    if not isinstance(description, CHECKABLE):
        raise RefusedError(
            "This site releases no extremes (--allow stats), and an exact quantile is a row's own "
            "value. Ask for means, or for counts in bands."
        )
    steps = view.preparation
    if steps.row_choices or steps.fills or steps.paddings or view.arrangement != Arrangement():
        raise RefusedError(
            "This site allows statistics only of rows as they are (--allow stats). Do without "
            "take(), split(), fill_missing() and shuffle()."
        )


@attrs.frozen
class Statistic:
    """A program of `fd.stats` that a driver may run, as long as each call passes `check`."""

    description: Description
    thresholds: Thresholds

    def check(
        self, stage: ClientStage, parts: Sequence[Any], hashes: np.ndarray, ledger: Ledger
    ) -> None:
        """Checks a call of the stage on `parts`. `hashes` has one for each row of the dataset."""
        *shared, view = parts
        rows, hashes = _rows_in(view, hashes)
        _, *parameters = plan_for(stage.function).parameters
        given: dict[Any, Any] = dict(zip(stage.shared, shared, strict=True))
        names = zip(self.description.arguments, parameters, strict=True)
        arguments = {name: given[slot] for name, slot in names if slot in given}
        # A secure sum's bound comes from the driver too, and each client would say if it is over.
        if any(value != BOUND for slot, value in given.items() if slot not in parameters):
            raise RefusedError("This site allows a statistic only with its program's own bound.")
        exposure = exposure_of(self.description, rows, arguments)
        if not len(rows):
            return
        cells = [np.arange(len(rows)) if exposure.used is None else np.flatnonzero(exposure.used)]
        cells += [cell for table in exposure.tables for cell in self._cells_of(table)]
        self._require_large([len(rows), *map(len, cells)])
        if exposure.variables:
            self._check_model(exposure, len(rows))
        subsets.note(
            ledger, (hashes[cell] for cell in cells if len(cell)), self.thresholds.min_cell
        )

    def _cells_of(self, table: np.ndarray) -> Iterator[np.ndarray]:
        """The positions of each cell's rows, unless all are in one."""
        if (table == table[:1]).all():
            return
        _, numbers, sizes = np.unique(table, return_inverse=True, return_counts=True, axis=0)
        self._require_large(sizes)
        yield from np.split(np.argsort(numbers.ravel(), kind="stable"), sizes.cumsum()[:-1])

    def _require_large(self, sizes: Sequence[int] | np.ndarray) -> None:
        least = self.thresholds.min_cell
        if ((np.asarray(sizes) > 0) & (np.asarray(sizes) < least)).any():
            raise RefusedError(
                f"A cell, a level or a step of this statistic has fewer than {least} of this "
                "site's rows (--min-cell). Merge levels, or use a coarser grid or more rows."
            )

    def _check_model(self, exposure: Exposure, count: int) -> None:
        ratio = self.thresholds.max_parameter_ratio
        if exposure.parameters > ratio * count:
            raise RefusedError(
                f"The model has over {ratio:g} parameters for each of this site's rows "
                "(--max-parameter-ratio). Leave out some terms."
            )
        matrix = np.column_stack([np.ones(count), *exposure.variables, *exposure.parts])
        # The product of two indicators counts a cell of their table.
        indicators = matrix[:, np.isin(matrix, (0, 1)).all(axis=0)]
        both_ways = np.hstack([indicators, 1 - indicators])
        self._require_large(both_ways.T @ both_ways)
        # Rows that are not finite spoil their sums, and are a cell that has been checked.
        matrix = np.where(np.isfinite(matrix), matrix, 0)
        for weights in exposure.weights:
            if not _is_spread(matrix, np.abs(weights), self.thresholds.min_cell):
                raise RefusedError(
                    "The model would rest too much on a few of this site's rows, and the site "
                    "releases no extremes (--allow stats). Transform or leave out a term that has "
                    "outliers, or that separates the outcomes."
                )


def _rows_in(view: ResidentView, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a view's clients, and their hashes."""
    (column,) = view.base.clients.records.columns
    assert isinstance(column, Sliced)
    chosen = arrays.ranges(column.starts[view.positions], column.lengths[view.positions])
    kept = view.base.kept
    return column.data[chosen], (hashes if kept is None else hashes[kept])[chosen]


@np.errstate(all="ignore")
def _is_spread(matrix: np.ndarray, weights: np.ndarray, least: int) -> bool:
    """Whether the weights amount to `least` rows, of which none has a direction to itself."""
    shares = weights / weights.max()
    if not shares.sum() ** 2 >= least * (shares**2).sum():
        return False
    sizes = np.abs(matrix).max(axis=0)
    scaled = matrix / np.where(sizes > 0, sizes, 1) * np.sqrt(shares)[:, None]
    directions, lengths, _ = np.linalg.svd(scaled, full_matrices=False)
    leverages = (directions[:, lengths > 1e-12 * lengths[0]] ** 2).sum(axis=1)
    return bool(leverages.max() <= _MOST_LEVERAGE)
