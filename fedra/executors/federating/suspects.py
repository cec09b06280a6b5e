"""Stops a call, at the driver, whose clients crash each worker that they are sent to."""

import secrets
from collections.abc import Mapping

import attrs
import numpy as np

from fedra.errors import WorkerError
from fedra.executors.federating.fleet import Member
from fedra.executors.federating.worker_proxy import WorkerProxy, on_each
from fedra.types import TensorType
from fedra.values.clients import readable_id
from fedra.values.value import Value

_NONCE = TensorType("int64")
_IDS_SHOWN = 20


@attrs.frozen
class _Share:
    """The clients that one process of a worker was last given, in an attempt that failed."""

    member: Member
    instance: str | None
    ids: np.ndarray | None

    @property
    def has_died(self) -> bool:
        """A worker that is back as the same process was only cut off."""
        connection = self.member.connection
        return connection.problem is not None or connection.instance != self.instance


class Suspects:
    """The record of which clients each worker had when it died, over the attempts of one call."""

    def __init__(self) -> None:
        self._shares: dict[tuple[Member, str | None], _Share] = {}
        self._instances: dict[Member, str | None] = {}
        self._deaths: list[_Share] = []

    async def begin_attempt(self, workers: Mapping[WorkerProxy, Member]) -> None:
        """Before a retry, pings each worker, and raises `WorkersLostError` for one that is gone.

        Otherwise workers that went down together, and were found out one by one, would pass for
        the victims of the clients that moved between them.
        """
        self._instances = {member: member.connection.instance for member in workers.values()}
        if self._shares:
            self._deaths = [share for share in self._shares.values() if share.has_died]
            await on_each(list(workers), _roll_call)

    def end_failed_attempt(self, workers: Mapping[WorkerProxy, Member]) -> None:
        for worker, member in workers.items():
            instance = self._instances[member]
            self._shares[member, instance] = _Share(member, instance, worker.client_ids)

    def require_innocent(self, lost: WorkerProxy) -> None:
        """Fails the call if a lost worker was sent clients that were at an earlier death too."""
        for death in self._deaths:
            if death.ids is None or lost.client_ids is None:
                continue
            if len(ids := np.intersect1d(death.ids, lost.client_ids)):
                raise _accusation(death.member.connection.name, lost.name, ids)

    def has_died_before(self, member: Member) -> bool:
        return any(death.member is member for death in self._deaths)


async def _roll_call(worker: WorkerProxy) -> None:
    """The value is new each time, so that no cache can answer for the worker."""
    nonce = Value(_NONCE, [np.array(secrets.randbits(63), np.int64)])
    await worker.executor.answer(nonce)


def _accusation(first: str, second: str, ids: np.ndarray) -> WorkerError:
    deaths = f"{first} died twice" if first == second else f"{first} and then {second} died"
    shown = [readable_id(id_) for id_ in ids[:_IDS_SHOWN]]
    more = f", and {len(ids) - len(shown):,} more" if len(ids) > len(shown) else ""
    error = WorkerError(
        f"{deaths} with the same clients, so the call stops before it reaches another worker. "
        "The program may crash on the data of one of them, or run out of memory: see the workers' "
        f"logs. The suspects are: {', '.join(map(repr, shown))}{more}."
    )
    return error.at(client=shown[0]) if len(ids) == 1 else error
