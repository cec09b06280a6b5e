"""The executor that runs a program's plan across a server and the clients' executors."""

import collections
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.state.contents import StateArgument
from fedra.errors import FedraError, TypeCheckError, WorkerError, WorkerLostError
from fedra.executors.context import call_context, current_call
from fedra.executors.deferring import DeferringExecutor
from fedra.executors.federating.fleet import AlwaysThere, Fleet, Member
from fedra.executors.federating.plan_run import PlanRun
from fedra.executors.federating.state_updates import StateUpdates, require_keepers
from fedra.executors.federating.suspects import Suspects
from fedra.executors.federating.worker_proxy import WorkerProxy, WorkersLostError, on_each
from fedra.executors.protocol import Callee, Executor
from fedra.executors.tasks import concurrently, planned
from fedra.ir.program import Function
from fedra.language.calling import WorkerQuery
from fedra.language.pinning import OptionalWorkerQuery
from fedra.values.value import Value

# A worker that is lost this often in one call is given up on, even if it never died.
_LOSSES_ALLOWED = 3
_DIED_TWICE = (
    "It died twice in this call. The suspects are the clients that it holds: the program may "
    "crash on the data of one of them, or run out of memory. See its log."
)


class FederatingExecutor(DeferringExecutor):
    """Runs federated programs. If a worker drops out, the call starts again with those that remain.

    Args:
        server: The executor for server stages.
        clients: The executors that share the clients' work, by name.
        masked: Whether secure sums hide each of those executors' part. Workers insist on it.
    """

    def __init__(
        self, server: Executor, clients: Mapping[str, Executor] | Fleet, *, masked: bool = False
    ) -> None:
        self._masked = masked
        self._server = server
        if not isinstance(clients, Fleet):
            clients = Fleet(
                [Member(executor, AlwaysThere(name)) for name, executor in clients.items()]
            )
        self._fleet = clients

    async def close(self) -> None:
        await concurrently([self._fleet.close(), self._server.close()])

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        result, parts = function.type_signature.result, argument.parts if argument else ()
        if isinstance(function, WorkerQuery):
            is_hurried = isinstance(function, OptionalWorkerQuery) and not function.waits
            with call_context(min_workers=0 if is_hurried else current_call().min_workers):
                survey = functools.partial(_survey, function)
                return Value(result, await self._persist(survey, needs_all=True))
        if not isinstance(function, Function):
            raise TypeCheckError("A FederatingExecutor runs whole computations only.")
        plan = await planned(function)
        states = [part for part in parts if isinstance(part, StateArgument)]
        keeps_shared_ids = not all(state.memory.numbers_namesakes for state in states)

        async def attempt(sites: Sequence[WorkerProxy]) -> list[Any]:
            if keeps_shared_ids:
                for site in sites:
                    site.aliases = {}
            updates = StateUpdates(parts, result, plan.results)
            return await PlanRun(plan, self._server, updates, self._masked).run(parts, sites)

        if not plan.client_stages:
            return Value(result, await attempt([]))
        is_held = any(isinstance(part, HeldView) for part in parts)
        return Value(result, await self._persist(attempt, needs_all=is_held))

    async def _persist(
        self, attempt: Callable[[Sequence[WorkerProxy]], Awaitable[list[Any]]], needs_all: bool
    ) -> list[Any]:
        """Makes attempts with the workers that are there, until one has no dropouts."""
        losses: collections.Counter[Member] = collections.Counter()
        excluded: dict[Member, FedraError] = {}
        suspects = Suspects()
        while True:
            members = await self._fleet.wait_for_members(needs_all=needs_all, excluded=excluded)
            sites, has_begun = self._fleet.sites(members), False
            try:
                await suspects.begin_attempt(sites)
                has_begun = True
                return await attempt(list(sites))
            except WorkersLostError as dropout:
                if has_begun:
                    current_call().recorder.attempts += 1
                    suspects.end_failed_attempt(sites)
                for site, problem in dropout.problems.items():
                    member = sites[site]
                    losses[member] += 1
                    if not isinstance(problem, WorkerLostError):
                        excluded[member] = problem
                        continue
                    suspects.require_innocent(site)
                    if has_begun and needs_all and suspects.has_died_before(member):
                        excluded[member] = WorkerError(_DIED_TWICE)
                    elif losses[member] == _LOSSES_ALLOWED:
                        excluded[member] = problem
            finally:
                for site in sites:
                    site.release()


async def _survey(survey: WorkerQuery, sites: Sequence[WorkerProxy]) -> list[np.ndarray]:
    async def ask(site: WorkerProxy) -> list[bytes]:
        question = survey.question(site.name)
        if question is None:
            return []
        answer = (await site.result_of(question, None)).parts[0].item()
        return [site.name.encode(), answer if isinstance(answer, bytes) else str(answer).encode()]

    require_keepers(survey.required, sites)
    rows = [row for row in await on_each(sites, ask) if row]
    return [np.array(rows, object).reshape(-1, 2)]
