"""Has workers merge their partial aggregates in a tree, so that the driver receives only one.

This runs at the driver. Only Ray's actors can reach one another, so only they take part.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from fedra.data.site_functions.peers import Offer, PairWithOffer
from fedra.executors.federating.worker_proxy import WorkerProxy, on_each
from fedra.executors.request import Key, Request, Selection, Struct
from fedra.planner.stages import ClientStage
from fedra.values.value import Value

# The most partial aggregates that one worker, or the driver, merges at a time.
FAN_IN = 4


class MergeTree:
    """The merging of one stage's partial aggregates, level by level.

    Neighbours merge, so the order of the workers is kept and a run repeats bit for bit.
    """

    def __init__(self, stage: ClientStage, shared: Sequence[Value]) -> None:
        values = dict(zip(stage.shared, shared, strict=True))
        self._stage = stage
        self._captured = [values[slot] for slot in stage.merge_shared]
        self._offers: dict[WorkerProxy, tuple[Key, str]] = {}

    @staticmethod
    def suits(stage: ClientStage, workers: Sequence[WorkerProxy]) -> bool:
        is_worthwhile = len(workers) > FAN_IN and bool(stage.state)
        return is_worthwhile and all(worker.peer_address for worker in workers)

    def hold_back(self, worker: WorkerProxy, partial: Request) -> Request:
        """The request that leaves a partial aggregate at its worker, and gives its client count."""
        kept = worker.keep(partial)
        return Struct([Selection(kept, 0), self._offer(worker, kept)])

    async def merged(self, workers: Sequence[WorkerProxy]) -> Sequence[Any]:
        """The merged state of all the workers, once each has answered its `hold_back` request."""
        while len(workers) > FAN_IN:
            await self._merge_level(workers)
            workers = workers[::FAN_IN]
        (total,) = await on_each(
            workers[:1], lambda root: root.executor.answer(self._merge_at(root, workers))
        )
        return total.parts[-len(self._stage.state) :]

    async def _merge_level(self, workers: Sequence[WorkerProxy]) -> None:
        groups = {workers[at]: workers[at : at + FAN_IN] for at in range(0, len(workers), FAN_IN)}

        async def merge(leader: WorkerProxy) -> None:
            merged = leader.keep(self._merge_at(leader, groups[leader]))
            await leader.executor.answer(self._offer(leader, merged))

        await on_each([leader for leader, group in groups.items() if len(group) > 1], merge)

    def _offer(self, worker: WorkerProxy, partial: Key) -> Request:
        ticket = secrets.token_hex(16)
        self._offers[worker] = partial, ticket
        return worker.call(Offer(partial.type_signature, ticket), partial)

    def _merge_at(self, leader: WorkerProxy, group: Sequence[WorkerProxy]) -> Request:
        merge, size = self._stage.merge, len(self._stage.state)
        assert merge.type_signature.parameter is not None
        merged: Request = self._offers[leader][0]
        for peer in group[1:]:
            assert peer.peer_address is not None
            own, ticket = Struct([merged, *self._captured]), self._offers[peer][1]
            pair = PairWithOffer(
                own.type_signature, merge.type_signature.parameter, size, peer.peer_address, ticket
            )
            merged = leader.call(merge, leader.call(pair, own))
        return merged
