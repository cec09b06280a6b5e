"""The executor at the driver that runs a program across the server and the workers."""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.site_functions.dataset_views import HeldView
from fedra.data.site_functions.release_terms import IsPending
from fedra.data.state.contents import StateArgument
from fedra.errors import (
    ApprovalPendingError,
    FedraError,
    TypeCheckError,
    WorkerError,
    WorkerLostError,
)
from fedra.executors.adapters import as_layer
from fedra.executors.context import call_context, current_call
from fedra.executors.federating import older_workers
from fedra.executors.federating.fleet import Connection, Fleet, Member
from fedra.executors.federating.plan_run import PlanRun
from fedra.executors.federating.state_updates import StateUpdates, require_keepers
from fedra.executors.federating.suspects import Suspects
from fedra.executors.federating.worker_proxy import WorkerProxy, WorkersLostError, on_each
from fedra.executors.layers import Evaluator
from fedra.executors.protocol import Callee, Executor
from fedra.executors.tasks import concurrently, planned
from fedra.ir.program import Function
from fedra.language.calling import WorkerQuery
from fedra.language.derivations import leaf_of
from fedra.language.pinning import OptionalWorkerQuery
from fedra.planner.plans import Plan
from fedra.types import Type
from fedra.values.value import Value

RunOn = Callable[[Sequence[WorkerProxy]], Awaitable[list[Any]]]

_SECONDS_BETWEEN_ASKING = 0.5
# A worker that is lost this often in one call is given up on, even if it never died.
_LOSSES_ALLOWED = 3
_DIED_TWICE = (
    "It died twice in this call. The suspects are the clients that it holds: the program may "
    "crash on the data of one of them, or run out of memory. See its log."
)

_log = logging.getLogger("fedra")


class FederatingExecutor(Evaluator):
    """An executor that runs federated programs, by sending their stages to other executors.

    If a worker is lost, the call starts again with those that remain.

    Args:
        server: The executor for server stages.
        clients: The executors that share the clients' work, by name.
        masked: Whether secure sums hide each of those executors' part. Workers insist on it.
    """

    def __init__(
        self, server: Executor, clients: Mapping[str, Executor] | Fleet, *, masked: bool = False
    ) -> None:
        self._masked = masked
        self._server = as_layer(server)
        if not isinstance(clients, Fleet):
            clients = Fleet(
                [Member(as_layer(each), Connection(name)) for name, each in clients.items()]
            )
        self._fleet = clients

    async def close(self) -> None:
        await concurrently([self._fleet.close(), self._server.close()])

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        result, parts = function.type_signature.result, argument.parts if argument else ()
        if isinstance(function, WorkerQuery):
            skips_absent = isinstance(function, OptionalWorkerQuery) and not function.waits
            with call_context(min_workers=0 if skips_absent else current_call().min_workers):
                ask_each = functools.partial(_ask_each, function)
                return Value(result, await self._with_retries(ask_each, needs_all=True))
        if not isinstance(function, Function):
            raise TypeCheckError("A FederatingExecutor runs whole computations only.")
        plan = await planned(function)
        states = [part for part in parts if isinstance(part, StateArgument)]
        keeps_shared_ids = not all(state.memory.numbers_namesakes for state in states)

        async def run_plan(workers: Sequence[WorkerProxy]) -> list[Any]:
            if keeps_shared_ids:
                for worker in workers:
                    worker.aliases = {}
            if not older_workers.are_among(workers):
                return await self._run(plan, result, parts, workers)
            adapted = await asyncio.to_thread(older_workers.adapted, function, workers)
            if adapted is function:
                return await self._run(plan, result, parts, workers)
            with older_workers.explaining_refusals(workers):
                return await self._run(await planned(adapted), result, parts, workers)

        if not plan.client_stages:
            return Value(result, await run_plan([]))
        is_held = any(isinstance(part, HeldView) for part in parts)
        if current_call().only_worker is not None:
            with call_context(min_workers=None):
                return Value(result, await self._once_approved(run_plan, True, function, parts))
        return Value(result, await self._once_approved(run_plan, is_held, function, parts))

    async def _once_approved(
        self, run_on: RunOn, needs_all: bool, function: Function, parts: Sequence[Any]
    ) -> list[Any]:
        """Runs a program, and if the call may wait, again when the sites have decided on it.

        Meanwhile it only asks, since trying would use up the calls that other sites have allowed.
        """
        deadline = time.monotonic() + (current_call().wait_for_approval or 0)
        while True:
            try:
                return await self._with_retries(run_on, needs_all)
            except ApprovalPendingError as error:
                if time.monotonic() >= deadline:
                    raise
                _log.warning("Waiting for approval. %s", error)
                ask = functools.partial(_ask_if_pending, function, parts)
                while any(await self._with_retries(ask, needs_all)):
                    if time.monotonic() >= deadline:
                        raise
                    await asyncio.sleep(_SECONDS_BETWEEN_ASKING)

    def _run(
        self, plan: Plan, result: Type, parts: Sequence[Any], workers: Sequence[WorkerProxy]
    ) -> Awaitable[list[Any]]:
        updates = StateUpdates(parts, result, plan.results)
        return PlanRun(plan, self._server, updates, self._masked).run(parts, workers)

    async def _with_retries(self, run_on: RunOn, needs_all: bool) -> list[Any]:
        """Runs something on the workers that are there, and again each time that one is lost."""
        losses: dict[Member, int] = collections.defaultdict(int)
        excluded: dict[Member, FedraError] = {}
        suspects = Suspects()
        while True:
            fleet = self._fleet.part_for(current_call().only_worker)
            members = await fleet.wait_for_members(needs_all=needs_all, excluded=excluded)
            if fleet is not self._fleet:
                others = (m.connection.name for m in self._fleet.members if m not in members)
                current_call().recorder.left_out = dict.fromkeys(others, "The call was not for it.")
            workers, has_begun = self._fleet.proxies(members), False
            try:
                await suspects.begin_attempt(workers)
                has_begun = True
                return await run_on(list(workers))
            except WorkersLostError as loss:
                if has_begun:
                    current_call().recorder.attempts += 1
                    suspects.end_failed_attempt(workers)
                for worker, problem in loss.problems.items():
                    member = workers[worker]
                    losses[member] += 1
                    if not isinstance(problem, WorkerLostError):
                        excluded[member] = problem
                        continue
                    suspects.require_innocent(worker)
                    if has_begun and needs_all and suspects.has_died_before(member):
                        excluded[member] = WorkerError(_DIED_TWICE)
                    elif losses[member] == _LOSSES_ALLOWED:
                        excluded[member] = problem
            finally:
                for worker in workers:
                    worker.release()


async def _ask_if_pending(
    function: Function, parts: Sequence[Any], workers: Sequence[WorkerProxy]
) -> list[bool]:
    """Whether each site has yet to decide on the program, or on the leaf of a derived column."""
    held = [part.view.preparation for part in parts if isinstance(part, HeldView)]
    leaves = [leaf_of(each) for steps in held for each in steps.all_derivations]
    question = IsPending(tuple(each.digest for each in (function, *leaves)))

    async def ask(worker: WorkerProxy) -> bool:
        return bool(worker.revision and (await worker.result_of(question)).parts[0])

    return await on_each(workers, ask)


async def _ask_each(query: WorkerQuery, workers: Sequence[WorkerProxy]) -> list[np.ndarray]:
    """A table with a row for each worker that the query is for: its name, and its answer."""

    async def ask(worker: WorkerProxy) -> list[bytes]:
        question = query.question(worker.name)
        if question is None or worker.revision < query.revision:
            return []
        answer = (await worker.result_of(question)).parts[0].item()
        return [worker.name.encode(), answer if isinstance(answer, bytes) else str(answer).encode()]

    require_keepers(query.required, workers)
    rows = [row for row in await on_each(workers, ask) if row]
    return [np.array(rows, object).reshape(-1, 2)]
