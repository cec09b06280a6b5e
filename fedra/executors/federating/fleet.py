"""The driver's list of its workers, and its wait for enough of them before each call."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedra.data.tables import duplicate_ids
from fedra.errors import FedraError, RefusedError, WorkerError
from fedra.executors.context import current_call
from fedra.executors.federating.worker_proxy import REVISION, WorkerProxy
from fedra.executors.layers import Layer
from fedra.executors.tasks import concurrently

# How long a call that could go ahead waits for a worker that may be coming back.
_REJOIN_SECONDS = 1.0


@attrs.frozen
class Dialling:
    """One try at reaching a worker. `over` is done when the try has succeeded or failed."""

    over: asyncio.Future[None]
    started: float
    is_first: bool


class Connection:
    """What the driver knows of one worker. This base class stands for one that is always there.

    Attributes:
        instance: What identifies the worker's process, if it has ever been reached.
        room: How many bytes may be left there between calls, if that is limited.
        revision: Which additions to the protocol the worker knows.
        lone_clients: For each of its datasets that is one client, the digest of that client's id.
        peer_address: Where other workers can fetch values from it, if they can.
        needs_signed_peers: Whether it requires the workers in a secure sum to sign their keys.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.instance: str | None = name
        self.room: int | None = None
        self.revision = REVISION
        self.lone_clients: Mapping[str, str] = {}
        self.peer_address: str | None = None
        self.needs_signed_peers = False

    @property
    def problem(self) -> FedraError | None:
        """Why the worker is not there, or None if it is."""
        return None

    @property
    def backends(self) -> Sequence[str]:
        """The worker's preference list, as it announced it."""
        return ()

    def reconnect(self) -> Dialling | None:
        """Starts to dial, unless that is under way already or it is for the worker to do."""
        return None


@attrs.frozen(eq=False)
class Member:
    """One worker of a fleet."""

    executor: Layer
    connection: Connection

    def proxy(self, aliases: Mapping[str, str]) -> WorkerProxy:
        known = self.connection
        return WorkerProxy(
            known.name,
            self.executor,
            known.room,
            known.revision,
            known.peer_address,
            aliases,
            known.needs_signed_peers,
        )


class Fleet:
    """The workers of one runtime, in a fixed order."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)

    def part_for(self, only_worker: str | None) -> "Fleet":
        """The fleet of one worker, for a call that involves no other."""
        if only_worker is None:
            return self
        return Fleet([member for member in self.members if member.connection.name == only_worker])

    async def wait_for_members(
        self, *, needs_all: bool, excluded: Mapping[Member, FedraError]
    ) -> list[Member]:
        """Waits, for as long as the call's timeout allows, until enough members are there."""
        call = current_call()
        is_complete = not excluded and not any(m.connection.problem for m in self.members)
        if is_complete and len(self.members) >= (call.min_workers or 1) and self._is_settled():
            call.recorder.left_out = {}
            return _distinct(self.members)
        deadline = time.monotonic() + call.timeout
        for pause in backoff(limit=1.0):
            await self._reconnect([m for m in self.members if m not in excluded], deadline)
            problems = {
                m: p for m in self.members if (p := excluded.get(m) or m.connection.problem)
            }
            is_last_chance = time.monotonic() + pause >= deadline
            present = [m for m in self.members if m not in problems]
            if self._suffice(present, needs_all) and (is_last_chance or self._is_settled()):
                break
            hopeful = [
                m
                for m in self.members
                if m not in excluded and not isinstance(problems.get(m), RefusedError)
            ]
            if is_last_chance or not (self._may_grow() or self._suffice(hopeful, needs_all)):
                raise self._shortfall(problems, needs_all)
            await asyncio.sleep(pause)
        call.recorder.left_out = {m.connection.name: p.message for m, p in problems.items()}
        return _distinct(present)

    def proxies(self, present: Sequence[Member]) -> dict[WorkerProxy, Member]:
        """A new proxy for each of some members, for one attempt at a call."""
        # Those that are away count too, so that a client's id does not change while they are.
        known = [(m.connection.name, m.connection.lone_clients) for m in self.members]
        aliases = dict(zip(self.members, duplicate_ids.aliases(known), strict=True))
        return {member.proxy(aliases[member]): member for member in present}

    async def close(self) -> None:
        await concurrently(member.executor.close() for member in self.members)

    def _may_grow(self) -> bool:
        """Whether members may yet join that are not known now."""
        return False

    def _is_settled(self) -> bool:
        """Whether those that are about to join have had the time to."""
        return True

    def _suffice(self, present: Sequence[Member], needs_all: bool) -> bool:
        if (least := current_call().min_workers) is not None:
            return len(present) >= least
        # A worker that has never been there is more likely a mistake than a fault.
        required = (m for m in self.members if needs_all or m.connection.instance is None)
        return bool(present) and set(present).issuperset(required)

    async def _reconnect(self, members: Sequence[Member], deadline: float) -> None:
        call = current_call()
        attempts = [a for m in members if m.connection.problem and (a := m.connection.reconnect())]
        for attempt in attempts:
            patience = (call.late_after or call.timeout) if attempt.is_first else _REJOIN_SECONDS
            remaining = min(deadline, attempt.started + patience) - time.monotonic()
            if remaining > 0:
                await asyncio.wait([attempt.over], timeout=remaining)

    def _shortfall(self, problems: Mapping[Member, FedraError], needs_all: bool) -> FedraError:
        least, there = current_call().min_workers, len(self.members) - len(problems)
        lines = [
            f"{member.connection.name}: {problem.message}" for member, problem in problems.items()
        ]
        if least is not None:
            lines.insert(0, f"The call needs {least} workers (min_workers), but has {there}.")
        else:
            advice = " To go on without some, set min_workers." if there else ""
            lines.insert(0, f"The call lacks workers that it needs.{advice}")
        is_refusal = problems and all(isinstance(p, RefusedError) for p in problems.values())
        error = (RefusedError if is_refusal else WorkerError)("\n  ".join(lines))
        return (
            error.at(worker=next(iter(problems)).connection.name) if len(problems) == 1 else error
        )


def backoff(limit: float) -> Iterator[float]:
    """Pauses that double up to a limit."""
    pause = 0.05
    while True:
        yield pause
        pause = min(2 * pause, limit)


def _distinct(members: list[Member]) -> list[Member]:
    """A copy of the list, once it is sure that no worker is in it twice."""
    seen: dict[str | None, str] = {}
    for member in members:
        name = member.connection.name
        for identity in {name, member.connection.instance}:
            if identity in seen:
                raise WorkerError(
                    f"{seen[identity]} and {name} are the same worker, or have the same name. "
                    "List each worker once, and give each a name of its own."
                )
            seen[identity] = name
    return list(members)
