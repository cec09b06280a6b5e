"""The executor that runs a program's plan across a server and the clients' executors."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.bound import HeldView
from fedra.data.clients import Clients
from fedra.data.columns import Nested, Records, Stacked
from fedra.data.values import Value
from fedra.errors import FedraError, TypeCheckError, WorkerLostError
from fedra.executors.context import SERVER_NAME, current_call
from fedra.executors.deferring import DeferringExecutor
from fedra.executors.fleet import AlwaysThere, Fleet, Member
from fedra.executors.placement import Placement, place
from fedra.executors.protocol import Callee, Executor
from fedra.executors.sites import Dropout, Site, on_each
from fedra.executors.tasks import concurrently, planned
from fedra.ir.program import Function
from fedra.planner.exchanges import Bundle
from fedra.planner.plans import Plan
from fedra.planner.stages import ClientStage, SelectStage, ServerStage
from fedra.planner.steps import Slot
from fedra.types import FederatedType

# A worker that is lost this often in one call is given up on: the call may be what kills it.
_LOSSES_ALLOWED = 3


class FederatingExecutor(DeferringExecutor):
    """Runs federated programs. If a worker drops out, the call starts again with those that remain.

    Args:
        server: The executor for server stages.
        clients: The executors that share the clients' work, by name.
    """

    def __init__(self, server: Executor, clients: Mapping[str, Executor] | Fleet) -> None:
        self._server = server
        if not isinstance(clients, Fleet):
            clients = Fleet(
                [Member(executor, AlwaysThere(name)) for name, executor in clients.items()]
            )
        self._fleet = clients

    async def close(self) -> None:
        await concurrently([self._fleet.close(), self._server.close()])

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        if not isinstance(function, Function):
            raise TypeCheckError("A FederatingExecutor runs whole computations only.")
        plan, parts = await planned(function), argument.parts if argument else ()
        is_held = any(isinstance(part, HeldView) for part in parts)
        losses: collections.Counter[Member] = collections.Counter()
        excluded: dict[Member, FedraError] = {}
        while True:
            members = (
                await self._fleet.muster(needs_all=is_held, excluded=excluded)
                if plan.client_stages
                else []
            )
            sites = {Site(m.connection.name, m.executor, m.connection.room): m for m in members}
            try:
                results = await _Attempt(plan, self._server).run(parts, list(sites))
                return Value(function.type_signature.result, results)
            except Dropout as dropout:
                current_call().recorder.attempts += 1
                for site, problem in dropout.problems.items():
                    losses[sites[site]] += 1
                    if (
                        not isinstance(problem, WorkerLostError)
                        or losses[sites[site]] == _LOSSES_ALLOWED
                    ):
                        excluded[sites[site]] = problem
            finally:
                for site in sites:
                    site.release()


class _Attempt:
    """One run of a plan with one cohort. Nothing of it outlives it, so no client counts twice."""

    def __init__(self, plan: Plan, server: Executor) -> None:
        self._plan = plan
        self._server = server
        self._values: dict[Slot, Any] = dict(plan.constants)
        self._fetched: dict[Slot, list[Clients]] = {}
        self._placement = Placement({})

    async def run(self, argument: Sequence[Any], sites: Sequence[Site]) -> list[Any]:
        given = dict(zip(self._plan.parameters, argument, strict=True))
        self._values |= {slot: part for slot, part in given.items() if isinstance(slot, Slot)}
        if sites:
            current_call().recorder.clients = {site.name: 0 for site in sites}
            bundles = {bundle: part for bundle, part in given.items() if isinstance(bundle, Bundle)}
            self._placement = await place(bundles, sites)
        for phase in self._plan.phases:
            match phase:
                case ServerStage():
                    self._values.update(
                        zip(phase.block.results, await self._at_server(phase), strict=True)
                    )
                case SelectStage():
                    await self._select(phase)
                case ClientStage():
                    await self._at_clients(phase)
        return [
            self._gathered(slot) if slot in self._fetched else self._values[slot]
            for slot in self._plan.results
        ]

    async def _at_server(self, stage: ServerStage, *first: Any) -> Sequence[Any]:
        """Calls a stage on `first`, and then on the values of its other parameters."""
        parts = [*first, *(self._values[slot] for slot in stage.block.parameters[len(first) :])]
        assert stage.type_signature.parameter is not None
        server = Site(SERVER_NAME, self._server)
        try:
            result = await server.call(stage, Value(stage.type_signature.parameter, parts))
            return (await result.compute()).parts
        finally:
            server.release()

    async def _at_clients(self, stage: ClientStage) -> None:
        shared = [Value(slot.type, [self._values[slot]]) for slot in stage.shared]

        async def exchange(site: Site) -> list[Value]:
            bundles = self._placement.operands[site]
            for bundle in stage.bundles:
                bundles[bundle] = await site.embed(bundles[bundle])
            result = await site.call(
                stage, [*shared, *(bundles[bundle] for bundle in stage.bundles)]
            )
            if stage.kept.slots:
                bundles[stage.kept] = await site.select(result, 1)
            wanted = [
                await site.select(result, index) for index in ([0, 2] if stage.fetches else [0])
            ]
            return await concurrently(handle.compute() for handle in wanted)

        sites = list(self._placement.operands)
        answers = await on_each(sites, exchange)
        state: Sequence[Any] = ()
        for site, answer in zip(sites, answers, strict=True):
            count, *partial = answer[0].parts
            current_call().recorder.clients[site.name] = int(count)
            state = await self._at_server(stage.merge, *state, *partial) if state else partial
        self._values.update(zip(stage.state, state, strict=True))
        start = 0
        for fetch in stage.fetches:
            columns = slice(start, start := start + len(fetch.inputs))
            shares: list[Clients] = [answer[1].parts[0] for answer in answers]
            self._fetched[fetch.outputs[0]] = [
                Clients(s.ids, Records(len(s), s.records.columns[columns])) for s in shares
            ]

    async def _select(self, stage: SelectStage) -> None:
        """Looks each distinct key up once, and gives each site just what its clients asked for."""
        shares = self._fetched[stage.keys]
        columns = [
            column
            for share in shares
            for column in share.records.columns
            if not isinstance(column, Nested)
        ]
        keys = np.unique(np.concatenate([column.entries() for column in columns]))
        (table,) = await self._at_server(
            stage.lookup, Records(len(keys), [Stacked(keys, np.arange(len(keys)))])
        )
        for bundles, share, column in zip(
            self._placement.operands.values(), shares, columns, strict=True
        ):
            chosen = table.take(np.searchsorted(keys, column.entries()))
            sequences = Nested.of_lengths(
                chosen, np.full(len(share), chosen.count // max(len(share), 1))
            )
            bundles[stage.bundle] = Value(
                stage.bundle.type, [Clients(share.ids, Records(len(share), [sequences]))]
            )

    def _gathered(self, slot: Slot) -> Clients:
        assert isinstance(slot.type, FederatedType)
        clients = Clients.concatenate(self._fetched[slot], slot.type.member)
        order = self._placement.order
        return clients if order is None else clients.take(np.argsort(order))
