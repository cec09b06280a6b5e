"""The driver's reference to a dataset that stays at the workers."""

import json
import weakref
from collections.abc import Mapping

from fedra.data.arrangement import row_type
from fedra.data.site_functions.dataset_views import DescribeColumns, DescribeRows, HeldView
from fedra.data.site_functions.release_terms import NeedsSecureSums
from fedra.data.viewable import Viewable
from fedra.data.views import Preparation, View
from fedra.errors import DataError
from fedra.language import calling
from fedra.types import Type, to_type
from fedra.types.relations import promoted


class HeldData(Viewable):
    """A lazy view of a dataset that workers serve. `held` makes one."""

    def __init__(self, name: str, accepts_noise: bool = False) -> None:
        self._name = name
        self._view = View(accepts_noise=accepts_noise)
        # All views of this dataset share the cache, so that a loop over rounds asks only once.
        self._row_types = weakref.WeakKeyDictionary[calling.Runner, dict[Preparation, Type]]()

    def _row_type(self) -> Type:
        known = self._row_types.setdefault(calling.runner(), {})
        preparation = self._view.preparation
        if preparation not in known:
            known[preparation] = self._ask_row_type()
        return known[preparation]

    def _ask_row_type(self) -> Type:
        # A bool is promoted to any other dtype, so a column with no value at a site has no say.
        answers = self._ask(DescribeRows(self._name, self._view.preparation, empty="bool"))
        row = promoted(list(map(to_type, dict.fromkeys(answers.values()))))
        if row is None:
            raise DataError(
                f"The workers' rows differ: {' and '.join(sorted(set(answers.values()))):.1000}. "
                "Select the columns that all have, or declare a type. schema() compares the sites."
            )
        return row

    def _schemas(self) -> dict[str, dict[str, str]]:
        answers = self._ask(DescribeColumns(self._name))
        return {worker: json.loads(answer) for worker, answer in answers.items()}

    def _needs_secure_sums(self) -> bool:
        """Whether any site releases secure sums, and no plain ones."""
        query = calling.WorkerQuery(repr(self), lambda _: NeedsSecureSums(), revision=1)
        return str(True) in calling.ask_workers(query).values()

    def _ask(self, question: DescribeRows | DescribeColumns) -> Mapping[str, str]:
        return calling.ask_workers(calling.WorkerQuery(repr(self), lambda _: question))

    def _bind_rows(self, member: Type, where: str) -> HeldView:
        row_type(member, self._view.arrangement, where)  # This rejects a type that cannot fit.
        return HeldView(self._name, self._view, member)

    def __repr__(self) -> str:
        return f"held({self._name!r})"


def held(name: str, *, noisy: bool = False) -> HeldData:
    """The dataset that workers serve with `--data NAME=FILE`, as a client-placed value.

    Args:
        noisy: Accepts that a site clips its sums and adds noise to them, if it demands privacy.
    """
    if not isinstance(name, str) or not name:
        raise DataError(f"held() takes the name of a dataset, not {name!r}.")
    return HeldData(name, bool(noisy))
