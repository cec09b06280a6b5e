"""Decides, at the driver, which clients go to which worker, and how it gets their values."""

import asyncio
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedra.data.site_functions.client_keyed import KeyedByClient
from fedra.data.site_functions.dataset_views import (
    POSITIONS,
    Arrange,
    HeldView,
    LazyView,
    ResidentView,
)
from fedra.data.state.contents import StateArgument
from fedra.errors import CohortError
from fedra.executors.context import current_call
from fedra.executors.device.cohorts import different_clients
from fedra.executors.federating import older_workers
from fedra.executors.federating.held_cohorts import counts_of, shares_of
from fedra.executors.federating.state_updates import require_keepers
from fedra.executors.federating.worker_proxy import WorkerProxy
from fedra.executors.request import Call, Request, Struct
from fedra.planner.exchanges import Bundle
from fedra.planner.plans import COHORT
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Positions, Records
from fedra.values.value import Value

Supplied = Clients | ResidentView | LazyView
ClientPart = Supplied | HeldView | KeyedByClient

_ALL: Positions = slice(None)


@attrs.frozen
class Placement:
    """Where the clients of a call are.

    Attributes:
        operands: For each worker that has clients, the value of each bundle there.
        order: For the clients in the order of their workers, their places in the cohort.
    """

    operands: dict[WorkerProxy, dict[Bundle, Request]]
    order: np.ndarray | None = None
    is_held: bool = False


async def place(
    parts: Mapping[Bundle, ClientPart], workers: Sequence[WorkerProxy], is_masked: bool
) -> Placement:
    """`is_masked` says whether the call has a secure sum between the workers."""
    keyed = {bundle: part for bundle, part in parts.items() if isinstance(part, KeyedByClient)}
    held = {bundle: part for bundle, part in parts.items() if isinstance(part, HeldView)}
    supplied = {b: part for b, part in parts.items() if isinstance(part, Supplied)}
    if held:
        return await _place_held(held, supplied, keyed, workers, is_masked)
    supplied = supplied or {COHORT: _bare_cohort()}
    # A worker in this process loads its clients a wave at a time. Others are sent whole cohorts.
    if len(workers) > 1 or workers[0].room is not None:
        for bundle, part in supplied.items():
            if isinstance(part, LazyView):
                supplied[bundle] = await asyncio.to_thread(part.loaded)
            if isinstance(view := supplied[bundle], ResidentView) and not _stays(view, workers):
                supplied[bundle] = await asyncio.to_thread(view.resolve)
    leader = max(supplied.values(), key=_has_ids)
    for bundle, by_client in keyed.items():
        if by_client.is_quick_for(ids := leader.ids):
            supplied[bundle] = by_client.for_ids(ids)
        else:
            supplied[bundle] = await asyncio.to_thread(by_client.for_ids, ids)
    # A private round must not fail because its cohort happens to fall at one worker.
    return _place_supplied(supplied, leader, workers, is_masked and current_call().is_private)


def _bare_cohort() -> Clients:
    count = current_call().num_clients
    if count is None:
        raise CohortError(
            "No argument shows how many clients there are. "
            "Pass num_clients to the runtime, as in `with fd.local(num_clients=10):`."
        )
    return Clients.numbered(Records(count, ()))


def _place_supplied(
    parts: Mapping[Bundle, Supplied],
    leader: Supplied,
    workers: Sequence[WorkerProxy],
    uses_all: bool,
) -> Placement:
    """The clients have the ids of `leader`, which is one of the parts."""
    _require_same_counts([len(part) for part in parts.values()])
    others = (p for p in parts.values() if _has_ids(p) and p is not leader)
    if not all(np.array_equal(view.ids, leader.ids) for view in others):
        raise different_clients()

    def operand(bundle: Bundle, part: Supplied, index: int, share: Positions) -> Request:
        if not isinstance(part, Clients) and len(workers) == 1 and _is_arranged_there(part):
            return Value(bundle.type, [part])
        if isinstance(part, ResidentView) and _stays(part, workers):
            cut, base = part.base.shares(len(workers))[index]
            positions = part.positions[share]
            if not len(positions) or cut.start <= positions.min() <= positions.max() < cut.stop:
                view = Arrange(base.type_signature, part.arrangement, part.member)
                own = positions - cut.start if cut.start else positions
                return Call(view, Struct([base, Value(POSITIONS, [own])]))
        clients = Clients(leader.ids, _resolved(part).records)
        return Value(bundle.type, [clients if share is _ALL else clients.take(share)])

    shares, order = {0: _ALL}, None
    if len(workers) > 1 and (len(leader) or uses_all):
        places = _shares(list(parts.values()), workers)
        shares = {index: share for index, share in enumerate(places) if len(share) or uses_all}
        order = np.concatenate(places) if len(shares) > 1 else None
    for index, share in shares.items():
        workers[index].supplied = leader, share
    operands = {
        workers[index]: {b: operand(b, part, index, share) for b, part in parts.items()}
        for index, share in shares.items()
    }
    return Placement(operands, order)


def _shares(parts: Sequence[Supplied], workers: Sequence[WorkerProxy]) -> list[np.ndarray]:
    """For each worker, the places in the cohort of the clients that go to it."""
    for part in parts:
        if isinstance(part, ResidentView) and _stays(part, workers):
            owners = [cut.stop for cut, _ in part.base.shares(len(workers))]
            worker_of = np.searchsorted(owners, part.positions, side="right")
            return [np.flatnonzero(worker_of == index) for index in range(len(workers))]
    costs = np.asarray(sum(_resolved(part).records.costs() for part in parts))
    return [np.arange(cut.start, cut.stop) for cut in arrays.balanced_cuts(costs, len(workers))]


def _stays(view: ResidentView, workers: Sequence[WorkerProxy]) -> bool:
    """Whether the workers can arrange the base, and keep it all with room to spare."""
    if view.base.is_ragged or (view.arrangement.is_extended and older_workers.are_among(workers)):
        return False
    return all(
        worker.room is None or 2 * view.base.size <= worker.room * len(workers)
        for worker in workers
    )


def _is_arranged_there(part: ResidentView | LazyView) -> bool:
    """Whether a view goes as it is to a worker in this process, since its base cannot be packed."""
    return isinstance(part, LazyView) or part.base.is_ragged


def _resolved(part: Supplied) -> Clients:
    return part if isinstance(part, Clients) else part.resolve()


def _has_ids(part: Supplied) -> bool:
    return not isinstance(part, Clients) or part.has_ids


def _require_same_counts(counts: Sequence[int]) -> None:
    if len(set(counts)) > 1:
        listed = " and ".join(map(str, dict.fromkeys(counts)))
        raise CohortError(f"The arguments have {listed} clients. Give each the same clients.")


async def _place_held(
    held: Mapping[Bundle, HeldView],
    supplied: Mapping[Bundle, Supplied],
    keyed: Mapping[Bundle, KeyedByClient],
    workers: Sequence[WorkerProxy],
    is_masked: bool,
) -> Placement:
    listed = {bundle: part for bundle, part in supplied.items() if isinstance(part, Clients)}
    if len(listed) < len(supplied):
        raise CohortError(
            "Held data and ClientData have different clients, so they cannot be mixed."
        )
    operands: dict[WorkerProxy, dict[Bundle, Request]] = {worker: {} for worker in workers}
    busy: set[WorkerProxy] = set()
    for leader, part in held.items():
        shares = await shares_of(part, workers, is_masked)
        busy.update(worker for worker in workers if shares[worker].count != 0)
        for worker in workers:
            operands[worker][leader] = worker.call(shares[worker].view)
    for bundle, by_client in keyed.items():
        if isinstance(by_client, StateArgument):
            require_keepers(by_client.memory.versions, workers)
        for worker in workers:
            function, arguments = by_client.at_worker(worker.name, leader.type)
            cohort = operands[worker][leader] = worker.keep(operands[worker][leader])
            operands[worker][bundle] = worker.call(function, [cohort, *arguments])
    if listed:
        counts = await counts_of(shares)
        _require_same_counts([sum(counts), *map(len, listed.values())])
        offsets = arrays.offsets_of(counts)
        for worker, start, stop in zip(workers, offsets, offsets[1:], strict=False):
            operands[worker] |= {
                b: Value(b.type, [part.take(slice(start, stop))]) for b, part in listed.items()
            }
    # A worker with no client is left alone, unless it shares in the masks of a secure sum.
    needed = (
        workers if is_masked else [worker for worker in workers if worker in busy] or workers[:1]
    )
    return Placement({worker: operands[worker] for worker in needed}, is_held=True)
