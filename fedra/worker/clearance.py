"""Decides, at a worker, by what right a driver may run a program: if by any."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import attrs

from fedra.data import views
from fedra.data.site_functions.dataset_views import HeldView, table_named
from fedra.data.tables.duplicate_ids import dataset_of
from fedra.data.tables.headings import matching_columns
from fedra.data.tables.table import Table
from fedra.errors import RefusedError
from fedra.ir.program import Function
from fedra.worker.approvals import Approvals, Data, Use
from fedra.worker.policy import Policy, not_approved
from fedra.worker.visit import Visit

if TYPE_CHECKING:
    from fedra.worker.statistics import Statistic


@attrs.define
class Clearance:
    """The checks of the programs in one session. They follow the policy as it is at each moment."""

    _visit: Visit
    _last_checked: tuple[Policy, str] | None = None

    async def check_contents(self, function: Function) -> None:
        """The checks that do not depend on what a function is called on."""
        policy, last = self._visit.policy, self._last_checked
        if last is None or last[0] is not policy or last[1] != function.digest:
            await asyncio.to_thread(policy.check_program, function)
            self._last_checked = policy, function.digest

    async def require(
        self, function: Function, stage: int | None, held: Sequence[HeldView] = ()
    ) -> None:
        """Refuses a function that may not run on some views. `stage` is as for `Use`."""
        await self.check_contents(function)
        visit, policy = self._visit, self._visit.policy
        if policy.approved is None or function.digest in policy.approved:
            visit.statistics.pop(function.digest, None)
            return
        use = Use(function, stage, visit.driver, self._data_in(held) if policy.has_queue else {})
        if policy.has_queue and await asyncio.to_thread(Approvals(visit.ledger).allow, use):
            visit.statistics.pop(function.digest, None)
            return
        try:
            visit.statistics[function.digest] = await self._as_statistic(function, held, policy)
        except RefusedError:
            if not policy.has_queue:
                raise
            await asyncio.to_thread(Approvals(visit.ledger).refuse_for_now, use)

    async def _as_statistic(
        self, function: Function, held: Sequence[HeldView], policy: Policy
    ) -> "Statistic":
        """Refuses a program that is not one of `fd.stats`, or that no thresholds could allow."""
        if policy.thresholds and len(held) == 1 and (text := held[0].view.statistic):
            from fedra.worker import statistics  # Its programs load slowly.

            if found := await asyncio.to_thread(statistics.description_of, text, function.digest):
                statistics.require_checkable(found, held[0].view)
                return statistics.Statistic(found, policy.thresholds)
        raise not_approved(function, policy)

    def _data_in(self, held: Iterable[HeldView]) -> Data:
        found: dict[str, set[str]] = {}
        for each in held:
            table = table_named(each.name, self._visit.tables)
            own = found.setdefault(dataset_of(each.name), set())
            own.update(_columns_read(table, each.view.preparation))
        return {name: tuple(sorted(found[name])) for name in sorted(found)}


def _columns_read(table: Table, preparation: views.Preparation) -> Iterable[str]:
    """The table's names for all the columns on which a view's rows or values could depend."""
    if preparation.layout is None:
        return table.columns
    names: list[str | None] = []
    for steps in preparation.with_earlier:
        names += [] if steps.layout is None else views.columns_in(steps.layout)
        names += steps.drops
        for kind in (steps.filters, steps.fills, steps.encodings, steps.paddings):
            names += [each.column for each in kind]
        names += [each.column for each in steps.declarations]
        for derivation in steps.derivations:
            names += [*derivation.columns, *(each.column for each in derivation.encodings)]
    return {
        own
        for name in set(filter(None, names))
        for own in ([name] if name in table.columns else matching_columns(table.columns, name))
    }
