"""Runs a plan's stages in order, at the driver, and sends each client stage to the workers."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedra.errors import WorkerError
from fedra.executors.context import current_call
from fedra.executors.device import totals
from fedra.executors.federating.merging import MergeTree
from fedra.executors.federating.placement import Placement, place
from fedra.executors.federating.state_updates import StateUpdates
from fedra.executors.federating.worker_proxy import (
    WorkerProxy,
    WorkersLostError,
    on_each,
    require_revision,
)
from fedra.executors.layers import Layer
from fedra.executors.request import Call, Key, Request, Selection, Struct
from fedra.planner.exchanges import Bundle
from fedra.planner.plans import Plan
from fedra.planner.stages import ClientStage, SelectStage, ServerStage
from fedra.planner.steps import Slot
from fedra.types import FederatedType
from fedra.values.clients import Clients
from fedra.values.columns import Nested, Records, Stacked
from fedra.values.value import Value

# Each worker's answer, and the state that all their partial aggregates make together.
Collected = tuple[list[Value], Sequence[Any]]

_NOWHERE = Placement({})


class PlanRun:
    """One try at running a plan on one cohort.

    A retry makes a new one, so no client is counted twice.
    """

    def __init__(self, plan: Plan, server: Layer, updates: StateUpdates, masked: bool) -> None:
        self._masked = masked
        self._has_unmasked = False
        self._updates = updates
        self._plan = plan
        self._server = server
        self._values: dict[Slot, Any] = dict(plan.constants)
        self._fetched: dict[Slot, list[Clients]] = {}
        self._placement = _NOWHERE
        self._workers: list[WorkerProxy] = []

    async def run(self, argument: Sequence[Any], workers: Sequence[WorkerProxy]) -> list[Any]:
        given = dict(zip(self._plan.parameters, argument, strict=True))
        self._values |= {slot: part for slot, part in given.items() if isinstance(slot, Slot)}
        if workers:
            _require_operators(self._plan, workers)
            current_call().recorder.clients = {worker.name: 0 for worker in workers}
            bundles = {bundle: part for bundle, part in given.items() if isinstance(bundle, Bundle)}
            has_secure_sum = any(stage.secure_lanes for stage in self._plan.client_stages)
            self._placement = await place(bundles, workers, self._masked and has_secure_sum)
            self._workers = list(self._placement.operands)
        try:
            for phase in self._plan.phases:
                if isinstance(phase, ClientStage):
                    await self._at_clients(phase)
                elif isinstance(phase, SelectStage):
                    await self._select(phase)
                else:
                    results = await self._at_server(phase)
                    self._values.update(zip(phase.block.results, results, strict=True))
        except WorkersLostError as loss:
            if not self._has_unmasked:
                raise
            raise WorkerError(
                "A worker was lost after a secure sum. The call does not start again, since a "
                f"second total without that worker would reveal its part.{loss.listing}"
            ) from None
        return list(map(self._result, self._plan.results))

    async def _at_server(self, stage: ServerStage, *first: Any) -> Sequence[Any]:
        """Calls a stage on `first`, and then on the values of its other parameters."""
        parts = [*first, *(self._values[slot] for slot in stage.block.parameters[len(first) :])]
        assert stage.type_signature.parameter is not None
        argument = Value(stage.type_signature.parameter, parts)
        return (await self._server.answer(Call(stage, argument))).parts

    async def _at_clients(self, stage: ClientStage) -> None:
        shared = [Value(slot.type, [self._values[slot]]) for slot in stage.shared]
        if self._masked and stage.secure_lanes:
            collect = self._under_masks
        elif MergeTree.suits(stage, self._workers):
            collect = self._through_tree
        elif len(self._workers) > 1 and totals.is_merged_in_place(stage):
            collect = self._in_turn
        else:
            collect = self._directly
        answers, state = await collect(stage, shared)
        self._values.update(zip(stage.state, state, strict=True))
        for index, fetch in enumerate(stage.fetches, 1):
            self._fetched[fetch.outputs[0]] = [answer.element(index).parts[0] for answer in answers]

    async def _directly(self, stage: ClientStage, shared: Sequence[Value]) -> Collected:
        answers = await on_each(self._workers, functools.partial(self._exchange, stage, shared))
        return answers, await self._merged(stage, [answer.element(0).parts for answer in answers])

    async def _in_turn(self, stage: ClientStage, shared: Sequence[Value]) -> Collected:
        """The workers work at once but send in turn, so the driver holds one part and the total."""
        waiting: dict[WorkerProxy, Key] = {}
        total: list[np.ndarray] = []

        def count_only(worker: WorkerProxy, partial: Request) -> Request:
            waiting[worker] = worker.keep(partial)
            return Selection(waiting[worker], 0)

        async def add_to_total(worker: WorkerProxy) -> None:
            _, *partial = (await worker.executor.answer(waiting[worker])).parts
            if total:
                total[:] = await asyncio.to_thread(totals.merged, total, partial, stage)
            else:
                total.extend(await asyncio.to_thread(totals.own_copy, partial))

        exchange = functools.partial(self._exchange, stage, shared, in_place_of=count_only)
        answers = await on_each(self._workers, exchange)
        self._count_clients([answer.parts for answer in answers])
        for worker in self._workers:
            await on_each([worker], add_to_total)
        return answers, total

    async def _through_tree(self, stage: ClientStage, shared: Sequence[Value]) -> Collected:
        tree = MergeTree(stage, shared)
        exchange = functools.partial(self._exchange, stage, shared, in_place_of=tree.hold_back)
        answers = await on_each(self._workers, exchange)
        self._count_clients([answer.parts for answer in answers])
        return answers, await tree.merged(self._workers)

    async def _under_masks(self, stage: ClientStage, shared: Sequence[Value]) -> Collected:
        from fedra.executors.federating.secure_sums import Coordinator  # Its ciphers load slowly.

        coordinator = Coordinator(self._workers, stage.secure_lanes)
        await coordinator.agree()
        exchange = functools.partial(self._exchange, stage, shared, in_place_of=coordinator.mask)
        answers = await coordinator.collect(exchange)
        if coordinator.lost:
            self._go_on_without(coordinator.lost, stage)
        self._has_unmasked = True
        masked = {worker: answer.element(0).parts for worker, answer in answers.items()}
        # The driver's own clients have nothing to hide from it, so a private round can go on.
        if self._placement.is_held or not current_call().is_private:
            coordinator.require_hidden(masked)
        partials = await coordinator.unmask(masked)
        return list(answers.values()), await self._merged(stage, partials)

    async def _merged(self, stage: ClientStage, partials: Sequence[Sequence[Any]]) -> Sequence[Any]:
        self._count_clients(partials)
        state: Sequence[Any] = ()
        for _, *partial in partials:
            state = await self._at_server(stage.merge, *state, *partial) if state else partial
        return state

    def _count_clients(self, partials: Sequence[Sequence[Any]]) -> None:
        clients = current_call().recorder.clients
        for worker, partial in zip(self._workers, partials, strict=True):
            clients[worker.name] = int(partial[0])

    def _go_on_without(self, lost: dict[WorkerProxy, WorkerError], stage: ClientStage) -> None:
        """Leaves workers out, if that is allowed and nothing so far has counted their clients."""
        call, remaining = current_call(), len(self._placement.operands) - len(lost)
        is_allowed = call.min_workers is not None and remaining >= call.min_workers
        # The accounting of a private round needs to know who was there at the start.
        is_allowed &= not call.is_private
        if not (is_allowed and self._placement.is_held and stage is self._plan.client_stages[0]):
            raise WorkersLostError(lost)
        for worker, problem in lost.items():
            del self._placement.operands[worker], call.recorder.clients[worker.name]
            self._workers.remove(worker)
            call.recorder.left_out[worker.name] = problem.message
            self._updates.forget(worker)

    async def _exchange(
        self,
        stage: ClientStage,
        shared: Sequence[Value],
        worker: WorkerProxy,
        in_place_of: Callable[[WorkerProxy, Request], Request] | None = None,
    ) -> Value:
        """Runs a stage at a worker, in one round trip.

        It gives a struct: the worker's partial aggregates, and then each per-client result.

        `in_place_of` gives what the worker should send, if not its partial aggregates as they are.
        """
        bundles = self._placement.operands[worker]
        if stage is not self._plan.client_stages[-1]:  # A later stage may need the same values.
            for bundle in stage.bundles:
                bundles[bundle] = worker.keep(bundles[bundle])
        call = worker.call(stage, [*shared, *(bundles[bundle] for bundle in stage.bundles)])
        fetched = [fetch.outputs[0] for fetch in stage.fetches]
        leaves_something = stage.kept.slots or any(map(self._stays_at_workers, fetched))
        if not (in_place_of or leaves_something):
            return await worker.executor.answer(call)
        result = worker.keep(call)
        wanted: list[Request] = [Selection(result, at) for at in range(1 + len(stage.results))]
        if in_place_of:
            wanted[0] = in_place_of(worker, wanted[0])
        if stage.kept.slots:
            bundles[stage.kept] = worker.keep(wanted.pop(1))
        for index, slot in enumerate(fetched, 1):
            if self._stays_at_workers(slot):
                wanted[index] = await self._updates.write(slot, worker, wanted[index])
        return await worker.executor.answer(Struct(wanted))

    async def _select(self, stage: SelectStage) -> None:
        """Looks each distinct key up once, and gives each worker its own clients' values."""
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

    def _stays_at_workers(self, slot: Slot) -> bool:
        return self._placement.is_held and slot in self._updates

    def _result(self, slot: Slot) -> Any:
        if slot in self._updates:
            return self._updates.successor(
                slot, None if self._stays_at_workers(slot) else self._gathered(slot)
            )
        return self._gathered(slot) if slot in self._fetched else self._values[slot]

    def _gathered(self, slot: Slot) -> Clients:
        assert isinstance(slot.type, FederatedType)
        clients = Clients.concatenate(self._fetched[slot], slot.type.member)
        order = self._placement.order
        return clients if order is None else clients.take(np.argsort(order))


def _require_operators(plan: Plan, workers: Sequence[WorkerProxy]) -> None:
    if any(stage.sums_in_float32 for stage in plan.client_stages):
        require_revision(workers, 1, "To add up a model of 16 MiB or more")
