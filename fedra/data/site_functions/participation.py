"""Which sites take part in a round of training, whose cohort is drawn by chance.

A site may refuse a result that rests on too few rows, and a secure sum needs clients at enough
sites. An ordinary call then fails. A round goes on without the sites whose part is too small.
"""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from fedra.data import views
from fedra.data.site_functions.base import Reveals, SiteFunction
from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.site_functions.secure_steps import FEWEST_WORKERS
from fedra.data.tables.table import Table
from fedra.types import FunctionType, StructType
from fedra.values.value import Value


class Turnout(NamedTuple):
    """A site's answer to `Quorum`.

    Attributes:
        drawn: How many of its clients are in the cohort.
        is_enough: Whether those have as many rows as the site asks for.
        fewest_workers: The fewest workers that it lets a secure sum rest on.
        eligible: How many of its clients could have been drawn.
        sufficient: A number such that any that many of those have enough rows. It is one more
            than `eligible` if not even all of them do.
    """

    drawn: int
    is_enough: int
    fewest_workers: int
    eligible: int
    sufficient: int


@attrs.frozen(slots=False)
class Quorum(SiteFunction):
    """Asks a site whether its part of a cohort meets its own rules, which the site fills in.

    Attributes:
        is_private: Whether the driver needs `eligible` and `sufficient`, to account for privacy.
    """

    reveals = Reveals.COUNTS

    cohort: HeldView
    is_private: bool
    min_rows: int = 0
    fewest_workers: int = FEWEST_WORKERS

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, StructType(["int64"] * len(Turnout._fields)))

    def read(self, datasets: Mapping[str, Table]) -> Value:
        rows = self.cohort.locate(datasets).row_counts
        eligible, sufficient = self._before_the_draw(datasets) if self.is_private else (0, 0)
        turnout = Turnout(
            len(rows), rows.sum() >= self.min_rows, self.fewest_workers, eligible, sufficient
        )
        return Value(self.type_signature.result, [np.array(x, np.int64) for x in turnout])

    def _before_the_draw(self, datasets: Mapping[str, Table]) -> tuple[int, int]:
        view = self.cohort.view
        subsets = tuple(choice for choice in view.choices if isinstance(choice, views.Subset))
        everyone = attrs.evolve(self.cohort, view=attrs.evolve(view, choices=subsets))
        rows = everyone.locate(datasets).row_counts
        if not self.min_rows:
            return len(rows), 1
        return len(rows), 1 + int(np.searchsorted(np.sort(rows).cumsum(), self.min_rows))


@attrs.define(eq=False)
class Participation:
    """Goes with the call of a round, and comes back filled in by the executor.

    Attributes:
        population: For a private round, how many clients it is meant to draw from.
        turnouts: What each site said of its part, if the cohort is a sample of held data.
        fewest_sites: At how many sites there had to be clients, for any of them to take part.
        can_be_late: Whether a site would have been left out for taking too long.
        sat_out: The sites whose clients were drawn but did not take part, each with the reason.
    """

    population: int | None = None
    turnouts: list[Turnout] = attrs.field(factory=list)
    fewest_sites: int = 1
    can_be_late: bool = False
    sat_out: dict[str, str] = attrs.field(factory=dict)

    @property
    def is_private(self) -> bool:
        return self.population is not None

    def warn(self) -> None:
        for site, reason in self.sat_out.items():
            warnings.warn(f"{site} sits out the rounds in which {reason}.", stacklevel=3)
