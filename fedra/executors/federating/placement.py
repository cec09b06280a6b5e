"""Decides which clients go to which site, and how each site gets their values."""

import asyncio
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from fedra.data.site_functions.client_keyed import KeyedByClient
from fedra.data.site_functions.dataset_views import POSITIONS, Arrange, HeldView, ResidentView
from fedra.data.state.contents import StateArgument
from fedra.errors import CohortError
from fedra.executors.context import current_call
from fedra.executors.device.cohorts import different_clients
from fedra.executors.federating.held_cohorts import counts_of, shares_of
from fedra.executors.federating.state_updates import require_keepers
from fedra.executors.federating.worker_proxy import Deferred, Operand, WorkerProxy
from fedra.planner.exchanges import Bundle
from fedra.planner.plans import COHORT
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Positions, Records
from fedra.values.value import Value

Supplied = Clients | ResidentView
ClientPart = Supplied | HeldView | KeyedByClient

_ALL: Positions = slice(None)


@attrs.frozen
class Placement:
    """Where the clients of a call are.

    Attributes:
        operands: For each site that has clients, the value of each bundle there.
        order: For the clients in the order of their sites, their places in the cohort.
    """

    operands: dict[WorkerProxy, dict[Bundle, Operand]]
    order: np.ndarray | None = None
    is_held: bool = False


async def place(
    parts: Mapping[Bundle, ClientPart], sites: Sequence[WorkerProxy], is_masked: bool
) -> Placement:
    """`is_masked` says whether the call has a secure sum between the sites."""
    followers = {bundle: part for bundle, part in parts.items() if isinstance(part, KeyedByClient)}
    held = {bundle: part for bundle, part in parts.items() if isinstance(part, HeldView)}
    supplied = {b: part for b, part in parts.items() if isinstance(part, Supplied)}
    if held:
        return await _place_held(held, supplied, followers, sites, is_masked)
    supplied = supplied or {COHORT: _bare_cohort()}
    leader = max(supplied.values(), key=lambda part: isinstance(part, ResidentView))
    for bundle, follower in followers.items():
        supplied[bundle] = await asyncio.to_thread(follower.for_ids, leader.ids)
    # A private round must not fail because its cohort happens to fall at one site.
    return _place_supplied(supplied, leader, sites, is_masked and current_call().is_private)


def _bare_cohort() -> Clients:
    count = current_call().num_clients
    if count is None:
        raise CohortError(
            "No argument shows how many clients there are. "
            "Pass num_clients to the runtime, as in `with fd.local(num_clients=10):`."
        )
    return Clients.numbered(Records(count, ()))


def _place_supplied(
    parts: Mapping[Bundle, Supplied], leader: Supplied, sites: Sequence[WorkerProxy], uses_all: bool
) -> Placement:
    """The clients have the ids of `leader`, which is one of the parts."""
    _require_same_counts([len(part) for part in parts.values()])
    others = (p for p in parts.values() if isinstance(p, ResidentView) and p is not leader)
    if not all(np.array_equal(view.ids, leader.ids) for view in others):
        raise different_clients()

    def operand(bundle: Bundle, part: Supplied, index: int, share: Positions) -> Operand:
        if isinstance(part, ResidentView) and _stays(part, sites):
            cut, base = part.base.shares(len(sites))[index]
            positions = part.positions[share]
            if not len(positions) or cut.start <= positions.min() <= positions.max() < cut.stop:
                view = Arrange(base.type_signature, part.arrangement, part.member)
                own = positions - cut.start if cut.start else positions
                return Deferred(view, [base, Value(POSITIONS, [own])])
        clients = Clients(leader.ids, _resolved(part).records)
        return Value(bundle.type, [clients if share is _ALL else clients.take(share)])

    shares, order = {0: _ALL}, None
    if len(sites) > 1 and (len(leader) or uses_all):
        places = _shares(list(parts.values()), sites)
        shares = {index: share for index, share in enumerate(places) if len(share) or uses_all}
        order = np.concatenate(places) if len(shares) > 1 else None
    operands = {
        sites[index]: {b: operand(b, part, index, share) for b, part in parts.items()}
        for index, share in shares.items()
    }
    return Placement(operands, order)


def _shares(parts: Sequence[Supplied], sites: Sequence[WorkerProxy]) -> list[np.ndarray]:
    """For each site, the places in the cohort of the clients that go to it."""
    for part in parts:
        if isinstance(part, ResidentView) and _stays(part, sites):
            owners = [cut.stop for cut, _ in part.base.shares(len(sites))]
            site_of = np.searchsorted(owners, part.positions, side="right")
            return [np.flatnonzero(site_of == index) for index in range(len(sites))]
    costs = np.asarray(sum(_resolved(part).records.costs() for part in parts))
    return [np.arange(cut.start, cut.stop) for cut in arrays.balanced_cuts(costs, len(sites))]


def _stays(view: ResidentView, sites: Sequence[WorkerProxy]) -> bool:
    """Whether the sites can keep all of the base, with room to spare for the rest."""
    return all(site.room is None or 2 * view.base.size <= site.room * len(sites) for site in sites)


def _resolved(part: Supplied) -> Clients:
    return part.resolve() if isinstance(part, ResidentView) else part


def _require_same_counts(counts: Sequence[int]) -> None:
    if len(set(counts)) > 1:
        listed = " and ".join(map(str, dict.fromkeys(counts)))
        raise CohortError(f"The arguments have {listed} clients. Give each the same clients.")


async def _place_held(
    held: Mapping[Bundle, HeldView],
    supplied: Mapping[Bundle, Supplied],
    followers: Mapping[Bundle, KeyedByClient],
    sites: Sequence[WorkerProxy],
    is_masked: bool,
) -> Placement:
    listed = {bundle: part for bundle, part in supplied.items() if isinstance(part, Clients)}
    if len(listed) < len(supplied):
        raise CohortError(
            "Held data and ClientData have different clients, so they cannot be mixed."
        )
    operands: dict[WorkerProxy, dict[Bundle, Operand]] = {site: {} for site in sites}
    busy: set[WorkerProxy] = set()
    for leader, part in held.items():
        shares = await shares_of(part, sites, is_masked)
        busy.update(site for site in sites if shares[site].count != 0)
        for site in sites:
            operands[site][leader] = Deferred(shares[site].view)
    for bundle, follower in followers.items():
        if isinstance(follower, StateArgument):
            require_keepers(follower.memory.versions, sites)
        for site in sites:
            function, arguments = follower.at_worker(site.name, leader.type)
            operands[site][bundle] = Deferred(function, [operands[site][leader], *arguments])
    if listed:
        counts = await counts_of(shares)
        _require_same_counts([sum(counts), *map(len, listed.values())])
        offsets = arrays.offsets_of(counts)
        for site, start, stop in zip(sites, offsets, offsets[1:], strict=False):
            operands[site] |= {
                b: Value(b.type, [part.take(slice(start, stop))]) for b, part in listed.items()
            }
    # A site with no client is left alone, unless it shares in the masks of a secure sum.
    needed = sites if is_masked else [site for site in sites if site in busy] or sites[:1]
    return Placement({site: operands[site] for site in needed}, is_held=True)
