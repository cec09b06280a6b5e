"""Tracks, at the driver, the updates that one attempt at a call makes to `ClientState`s."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from fedra.data.state.contents import StateArgument
from fedra.data.state.versions import Version, backlogs
from fedra.errors import CohortError, TypeCheckError
from fedra.executors.context import current_call
from fedra.executors.federating.worker_proxy import WorkerProxy
from fedra.executors.request import Request
from fedra.planner.steps import Slot, Slots
from fedra.types import CLIENTS, FederatedType, StructType, Type
from fedra.types.relations import require_assignable
from fedra.values.clients import Clients
from fedra.values.value import part_types


class StateUpdates:
    """The states that a call updates, each under the slot of the result that updates it."""

    def __init__(self, argument: Iterable[Any], result: Type, slots: Slots) -> None:
        self._states: dict[Slot, StateArgument] = {}
        self._versions: dict[Slot, dict[str, Version]] = {}
        self._forgotten: dict[str, tuple[str, ...]] = {}
        for state in argument:
            if isinstance(state, StateArgument) and state.target is not None:
                slot = slots[_position(result, state.target, state.member)]
                if self._states.setdefault(slot, state) is not state:
                    raise TypeCheckError("One part of a result cannot update two ClientStates.")

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._states

    async def write(self, slot: Slot, worker: WorkerProxy, values: Request) -> Request:
        """The request that has a worker store its clients' new values."""
        version = self._versions.setdefault(slot, {})[worker.name] = Version.at(worker.name)
        writer = self._states[slot].writer(worker.name, values.type_signature, version)
        backlog = backlogs[worker.name]
        for pin in backlog.pins_due(writer.parent):
            await worker.result_of(pin)
            backlog.remove_pins([pin])
        self._forgotten[worker.name] = writer.forget
        return worker.call(writer, values)

    def forget(self, worker: WorkerProxy) -> None:
        """Leaves the state of a worker's clients as it was before the call."""
        for versions in self._versions.values():
            versions.pop(worker.name, None)
        self._forgotten.pop(worker.name, None)

    def successor(self, slot: Slot, clients: Clients | None) -> Any:
        """The new state, of the values that were fetched, or else of those that workers kept."""
        state = self._states[slot]
        if clients is not None:
            return state.successor(state.memory.with_clients(clients, state.member))
        # Only now is it certain that the workers have been told.
        for worker, tokens in self._forgotten.items():
            backlogs[worker].dropped.difference_update(tokens)
        versions = {**state.memory.versions, **self._versions.get(slot, {})}
        return state.successor(attrs.evolve(state.memory, member=state.member, versions=versions))


def require_keepers(keepers: Collection[str], workers: Sequence[WorkerProxy]) -> None:
    """Refuses a call whose runtime does not know of a worker that keeps part of a state.

    With `min_workers` the call goes on and reports that worker as left out, unless it may be there
    under another name. It would then pass for a new worker, whose clients start afresh.

    Args:
        keepers: The names of the workers that keep the state.
        workers: All the workers that are there, whether or not they have clients in the call.
    """
    call = current_call()
    unknown = sorted(
        set(keepers) - {worker.name for worker in workers} - call.recorder.left_out.keys()
    )
    may_be_renamed = any(worker.name not in keepers for worker in workers)
    if unknown and (may_be_renamed or call.min_workers is None):
        advice = (
            "Use the runtime whose workers keep it, and give each a --name that lasts."
            if may_be_renamed
            else "List every worker that keeps a part, or set min_workers to go on without some."
        )
        raise CohortError(
            f"This ClientState is at {', '.join(unknown)}, which this runtime lacks. {advice}"
        )
    reason = "It keeps part of a ClientState, but it is not one of this runtime's workers."
    call.recorder.left_out.update(dict.fromkeys(unknown, reason))


def _position(result: Type, path: Sequence[str | int], member: Type) -> int:
    """Which part of a result a path leads to."""
    position, type_ = 0, result
    for step in path:
        index = (
            type_.positions.get(step)
            if isinstance(type_, StructType) and isinstance(step, str)
            else step
        )
        if not isinstance(type_, StructType) or index not in range(len(type_.children)):
            raise TypeCheckError(
                f"updated_by: {step!r} does not lead to a placed value in {result}."
            )
        assert isinstance(index, int)
        position += sum(len(part_types(child)) for child in type_.children[:index])
        type_ = type_.children[index]
    what = "The part of the result that updates a ClientState"
    require_assignable(FederatedType(member, CLIENTS), type_, what)
    if isinstance(type_, FederatedType) and type_.all_equal:
        raise TypeCheckError(f"{what} is {type_}. Give each client its own with federated_map.")
    return position
