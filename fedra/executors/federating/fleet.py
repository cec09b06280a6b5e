"""The executors that clients' work can go to, and which of them are there for a call."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import attrs

from fedra.data.tables import duplicate_ids
from fedra.errors import FedraError, RefusedError, WorkerError
from fedra.executors.context import current_call
from fedra.executors.federating.worker_proxy import REVISION, WorkerProxy
from fedra.executors.protocol import Executor
from fedra.executors.tasks import concurrently

# How long a call that could go ahead waits for a worker that may be coming back.
_REJOIN_SECONDS = 1.0


class Connection(Protocol):
    """The state of the way to a worker."""

    @property
    def name(self) -> str: ...

    @property
    def instance(self) -> str | None:
        """What identifies the worker's process, if it has ever been reached."""

    @property
    def problem(self) -> FedraError | None:
        """Why the worker is not there, or None if it is."""

    @property
    def room(self) -> int | None:
        """How many bytes may be left there between calls, if that is limited."""

    @property
    def revision(self) -> int:
        """Which additions to the protocol the worker knows."""

    @property
    def backends(self) -> Sequence[str]:
        """The worker's preference list, as it announced it."""

    @property
    def lone_clients(self) -> Mapping[str, str]:
        """For each of its datasets that is one client, the digest of that client's id."""

    def reconnect(self) -> "Dialling | None":
        """Starts to dial, unless that is under way already or it is for the worker to do."""


@attrs.frozen
class Dialling:
    over: asyncio.Future[None]
    started: float
    is_first: bool


@attrs.frozen
class AlwaysThere:
    name: str
    problem: None = None
    room: None = None
    revision: int = REVISION
    backends: tuple[str, ...] = ()
    lone_clients: Mapping[str, str] = attrs.field(factory=dict, eq=False)

    @property
    def instance(self) -> str:
        return self.name

    def reconnect(self) -> None:
        return None


@attrs.frozen(eq=False)
class Member:
    executor: Executor
    connection: Connection


class Fleet:
    """Members in a fixed order."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members = list(members)

    async def wait_for_members(
        self, *, needs_all: bool, excluded: Mapping[Member, FedraError]
    ) -> list[Member]:
        """Waits, for as long as the call's timeout allows, until enough members are there."""
        call = current_call()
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

    def sites(self, present: Sequence[Member]) -> dict[WorkerProxy, Member]:
        """Some of the members, for one attempt at a call."""
        # Those that are away count too, so that a client's id does not change while they are.
        known = [(m.connection.name, m.connection.lone_clients) for m in self.members]
        aliases = dict(zip(self.members, duplicate_ids.aliases(known), strict=True))
        sites = {}
        for member in present:
            way = member.connection
            sites[
                WorkerProxy(way.name, member.executor, way.room, way.revision, aliases[member])
            ] = member
        return sites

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
    return members
