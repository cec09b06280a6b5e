"""Chooses some of each client's rows, for `take` and `split`, on the machine that has the table."""

import numpy as np

from fedra.data import seeds, views
from fedra.values import arrays


def chosen_rows(
    choice: views.RowChoice, kept: np.ndarray, ids: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """A mask of the rows that a choice leaves, of those in the mask `kept`."""
    rows = np.flatnonzero(kept)
    bounds = np.searchsorted(rows, offsets)
    starts, lengths = bounds[:-1], np.diff(bounds)
    if choice.seed is not None:
        rows = rows[seeds.shuffled(ids, lengths, np.ones_like(lengths), choice.seed)]
    if isinstance(choice, views.Take):
        counts = np.minimum(lengths, min(choice.count, len(rows)))
    else:
        counts = np.floor(choice.fraction * lengths + 0.5).astype(np.int64)
        if not choice.is_first:
            starts, counts = starts + counts, lengths - counts
    chosen = np.zeros_like(kept)
    chosen[rows[arrays.ranges(starts, counts)]] = True
    return chosen
