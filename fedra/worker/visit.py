"""The executor at a worker that runs one session's calls on the shared device.

A call of a program takes several requests, which must all see the same rows. So after a reload, a
session keeps the old tables until it has nothing left that was made from them.
"""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from fedra.data.site_functions.dataset_views import HeldView, ResidentView
from fedra.data.site_functions.participation import Quorum
from fedra.data.site_functions.release_terms import IsPending, NeedsSecureSums
from fedra.data.site_functions.secure_steps import Advertise, Notary
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.errors import RefusedError
from fedra.executors.layers import Evaluator
from fedra.executors.protocol import Callee
from fedra.planner.stages import ClientStage
from fedra.values.value import Value
from fedra.worker import site_privacy
from fedra.worker.approvals import Approvals
from fedra.worker.ledger import Ledger
from fedra.worker.policy import Policy
from fedra.worker.site import Rights, Site
from fedra.worker.site_device import SiteDevice

if TYPE_CHECKING:
    from fedra.worker.statistics import Statistic

DEFAULT_PATIENCE = 60.0


class Hold:
    """While one of these lives, its session keeps the tables that it has."""


@attrs.frozen(eq=False)
class _HeldRows(ResidentView):
    """Rows of the site's own, as opposed to those that a driver has sent."""

    dataset: str


class Visit(Evaluator):
    """One driver's session at a site.

    Args:
        site: Gives the settings that are in force.
        patience: For how many seconds after a reload a call may go on with the old tables.

    Attributes:
        statistics: By their digests, the programs that may run only within the site's thresholds.
    """

    def __init__(
        self,
        device: SiteDevice,
        site: Callable[[], Site],
        driver: str | None,
        ledger: Ledger | None = None,
        notary: Notary | None = None,
        patience: float = DEFAULT_PATIENCE,
    ) -> None:
        self.driver, self.tables = driver, ServedTables({})
        self.statistics: dict[str, Statistic] = {}
        self._device, self._site, self._ledger, self._patience = device, site, ledger, patience
        self._notary = notary
        self._holds = weakref.WeakSet[Hold]()
        self._rights: Rights | None = None

    @property
    def policy(self) -> Policy:
        return self._site().rights_of(self.driver).policy

    @property
    def ledger(self) -> Ledger:
        assert self._ledger is not None, "A policy that needs a ledger cannot be made without one."
        return self._ledger

    def hold(self) -> Hold:
        self._holds.add(hold := Hold())
        return hold

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        hold = self.hold()
        try:
            yield
        finally:
            self._holds.discard(hold)  # An error's traceback could keep it alive for long.

    def catch_up(self) -> bool:
        """Takes up the latest tables, if it can. Says whether earlier results may be outdated."""
        rights = self._site().rights_of(self.driver)
        if rights is self._rights:
            return False
        if not self._holds:
            self._rights, self.tables = rights, rights.tables
        elif time.monotonic() > rights.since + self._patience or _hides_more(rights, self.tables):
            raise RefusedError(
                "The site has read its data again, and a call that was under way cannot finish on "
                "the old rows. Call again."
            )
        return True

    async def close(self) -> None:
        """The device is the worker's, and stays open."""

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        if isinstance(function, ClientStage) and argument is not None:
            return await self._run_stage(function, argument)
        if isinstance(function, IsPending):
            return await asyncio.to_thread(self._is_pending, function)
        result = await self._device.call_on(self.tables, self._on_own_terms(function), argument)
        if isinstance(function, HeldView):
            fields = attrs.asdict(result.parts[0], recurse=False)
            return Value(result.type_signature, [_HeldRows(**fields, dataset=function.name)])
        return result

    def _on_own_terms(self, function: Callee) -> Callee:
        """Fills in the site's rules where a function has a place for them."""
        match function:
            case Advertise():
                return Advertise(self.policy.min_secure_workers, self._notary)
            case NeedsSecureSums():
                return NeedsSecureSums(self.policy.needs_secure_sums)
            case Quorum():
                policy = self.policy
                rules = policy.min_rows, policy.min_secure_workers
                return Quorum(function.cohort, function.is_private, *rules)
        return function

    def _is_pending(self, question: IsPending) -> Value:
        has_queue = self.policy.has_queue
        return question.answer(
            has_queue and Approvals(self.ledger).is_pending(self.driver, question.digests)
        )

    async def _run_stage(self, stage: ClientStage, argument: Value) -> Value:
        held = [part for part in argument.parts if isinstance(part, _HeldRows)]
        if held and (statistic := self.statistics.get(stage.function.digest)):
            hashes = await asyncio.to_thread(self.tables.row_hashes, held[0].dataset)
            await asyncio.to_thread(statistic.check, stage, argument.parts, hashes, self.ledger)
        if held and (terms := self.policy.privacy):
            run = site_privacy.NoisyRun(terms, self.ledger, self._on_device)
            return await run.result_of(stage, argument)
        return await self._on_device(stage, argument)

    async def _on_device(self, stage: ClientStage, argument: Value) -> Value:
        return await self._device.call_on(self.tables, stage, argument)


def _hides_more(rights: Rights, earlier: ServedTables) -> bool:
    now = rights.tables
    return any(
        name not in now or earlier[name].schema.keys() - now[name].schema for name in earlier
    )
