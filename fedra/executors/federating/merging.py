"""Merges partial aggregates in a tree of sites, so that the driver receives only one."""

from collections.abc import Sequence
from typing import Any, Protocol, cast, runtime_checkable

from fedra.executors.federating.worker_proxy import WorkerProxy, on_each
from fedra.executors.protocol import Handle
from fedra.planner.stages import ClientStage
from fedra.types import StructType, Type
from fedra.values.value import Value

# The most partial aggregates that one site, or the driver, merges at a time.
FAN_IN = 4
# A partial aggregate is a struct of a client count and a state. This is one without its state.
COUNT = StructType(["int64"])


@runtime_checkable
class Peer(Protocol):
    """An executor that can pass values to others of its kind, without the driver."""

    async def create_deposit(self, partial: Handle) -> Handle:
        """A handle to the `COUNT`. Computing it leaves all of `partial` where peers can get it."""

    async def create_merge(
        self, merge: Handle, deposits: Sequence[Handle], captured: Sequence[Handle], result: Type
    ) -> Handle:
        """The partial aggregate that any peers' computed deposits make together, in their order."""


class MergeTree:
    """Neighbours merge, so the order of the sites is kept and a run repeats bit for bit."""

    def __init__(self, stage: ClientStage, shared: Sequence[Value]) -> None:
        values = dict(zip(stage.shared, shared, strict=True))
        self._stage = stage
        self._captured = [values[slot] for slot in stage.merge_shared]
        self._deposits: dict[WorkerProxy, Handle] = {}

    @staticmethod
    def suits(stage: ClientStage, sites: Sequence[WorkerProxy]) -> bool:
        return (
            len(sites) > FAN_IN
            and bool(stage.state)
            and all(issubclass(kind, Peer) for kind in {type(site.executor) for site in sites})
        )

    async def hold_back(self, site: WorkerProxy, partial: Handle) -> Handle:
        """What the driver should compute in place of a site's partial aggregate."""
        self._deposits[site] = await site.own(cast("Peer", site.executor).create_deposit(partial))
        return self._deposits[site]

    async def merged(self, sites: Sequence[WorkerProxy]) -> Sequence[Any]:
        """The state of all the sites, once what `hold_back` gave for each is computed."""
        while len(sites) > FAN_IN:
            await self._merge_level(sites)
            sites = sites[::FAN_IN]

        async def finish(root: WorkerProxy) -> Value:
            return await (await self._merge_at(root, sites)).compute()

        (total,) = await on_each(sites[:1], finish)
        return total.parts[1:]

    async def _merge_level(self, sites: Sequence[WorkerProxy]) -> None:
        groups = {sites[at]: sites[at : at + FAN_IN] for at in range(0, len(sites), FAN_IN)}

        async def merge(leader: WorkerProxy) -> None:
            partial = await self._merge_at(leader, groups[leader])
            await (await self.hold_back(leader, partial)).compute()

        await on_each([leader for leader, group in groups.items() if len(group) > 1], merge)

    async def _merge_at(self, site: WorkerProxy, group: Sequence[WorkerProxy]) -> Handle:
        return await site.own(
            cast("Peer", site.executor).create_merge(
                await site.own(site.executor.create_value(self._stage.merge)),
                [self._deposits[member] for member in group],
                [await site.embed(value) for value in self._captured],
                self._stage.type_signature.result.children[0],
            )
        )
