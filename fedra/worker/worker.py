"""A worker: the sessions that it holds with drivers, over one device and one site's data."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import attrs

from fedra.backends import registry
from fedra.data.site_functions.secure_steps import Notary
from fedra.data.tables.table import Table
from fedra.errors import RefusedError, WorkerError
from fedra.executors.caching import DEFAULT_CACHE_BYTES
from fedra.executors.remote import greeting
from fedra.executors.remote.link import Link
from fedra.serialization import worker_pb2 as pb
from fedra.version import __version__
from fedra.worker.audit import Audit, AuditFile
from fedra.worker.budget import Budget
from fedra.worker.guard import Guard
from fedra.worker.ledger import Ledger
from fedra.worker.service import Service
from fedra.worker.site import Rights, Site
from fedra.worker.site_cache import SiteCache
from fedra.worker.site_device import SiteDevice
from fedra.worker.visit import DEFAULT_PATIENCE, Visit

DEFAULT_MAX_SESSIONS = 64
# A call that has several stages leaves a worker idle while the server takes its turn.
_QUIET_SECONDS = 1.0

_log = logging.getLogger("fedra.worker")


@attrs.define(kw_only=True, eq=False)
class Worker:
    """The process at a site that runs drivers' stages on its data.

    Each session has a cache of its own, so that no driver can tell what another has run.

    Attributes:
        patience: For how many seconds after a reload a call may go on with the old data.
    """

    name: str | None
    device: SiteDevice
    site: Site
    budget: Budget
    ledger: Ledger | None = None
    notary: Notary | None = None
    audit_file: AuditFile = attrs.field(factory=AuditFile)
    patience: float = DEFAULT_PATIENCE
    cache_bytes: int = DEFAULT_CACHE_BYTES
    max_sessions: int = DEFAULT_MAX_SESSIONS
    is_draining: bool = attrs.field(default=False, init=False)
    before_draining: list[Callable[[], Awaitable[None]]] = attrs.field(factory=list, init=False)
    _instance: str = attrs.field(factory=lambda: secrets.token_hex(16), init=False)
    _sessions: dict[Service, "_Session"] = attrs.field(factory=dict, init=False)

    def __attrs_post_init__(self) -> None:
        self.device._limit_memory(self.budget.max_bytes)

    def reload(self, site: Site) -> None:
        """Puts new settings in force. Sessions that are idle let go of the old tables at once."""
        self.site = site
        for session in self._sessions.values():
            with contextlib.suppress(RefusedError):  # Its driver is told at its next request.
                session.guard.catch_up()

    def hello(self) -> pb.Hello:
        return greeting.hello(
            name=self.name,
            instance=self._instance,
            max_message_bytes=self.budget.max_message_bytes,
            cache_bytes=self._cache_bytes,
            lone_clients=self.site.general.tables.lone_clients,
            needs_signed_peers=self.notary is not None and self.notary.is_required,
            backends=map(registry.announcement, registry.available(self.device.backends)),
        )

    def check_vacancy(self) -> None:
        if self.is_draining:
            raise WorkerError("It is shutting down.")
        if len(self._sessions) >= self.max_sessions:
            raise RefusedError(
                f"It has {self.max_sessions} sessions, which is its limit. "
                "Close other runtimes, or raise its --max-sessions."
            )

    async def serve(self, link: Link, driver: str | None, peer: str) -> None:
        """Holds a session until it is over.

        Args:
            driver: For the audit log, the name that the driver's certificate proves, if any.
            peer: For the audit log, where the link comes from, such as an address.
        """
        audit = Audit(self.audit_file, driver, peer)
        visit = Visit(
            self.device, lambda: self.site, driver, self.ledger, self.notary, self.patience
        )
        cache = SiteCache(visit, max_bytes=self._cache_bytes // 8)
        guard = Guard(cache, visit, audit)
        service = Service(link, guard, self.budget, guard.admit)
        audit.record("opened")
        _log.info("A session with %s has opened.", driver or peer)
        self._sessions[service] = _Session(guard, cache)
        try:
            await service.run()
        finally:
            del self._sessions[service]
            cache.clear()
            _log.info("The session with %s is over.", driver or peer)
            audit.record("closed")

    async def drain(self, patience: float) -> None:
        """Asks drivers for no new calls, and waits up to `patience` seconds for those under way."""
        self.is_draining = True
        for callback in self.before_draining:
            await callback()
        for service in self._sessions:
            service.announce_draining()
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and any(map(_is_busy, self._sessions)):  # noqa: ASYNC110 - going quiet is no event
            await asyncio.sleep(0.05)
        for service in list(self._sessions):
            await service.flush(deadline - time.monotonic())

    def status(self, rights: Rights | None = None) -> pb.WorkerStatus:
        """What it serves, to a driver with some rights, and what it is doing."""
        rights = rights or self.site.general
        policy, caches = rights.policy, [session.cache for session in self._sessions.values()]
        return pb.WorkerStatus(
            name=self.name,
            version=__version__,
            protocol=greeting.PROTOCOL,
            backends=[backend.name for backend in registry.available(self.device.backends)],
            datasets=[_describe(name, table) for name, table in rights.tables.items()],
            releases=policy.release.labels,
            min_rows=policy.min_rows,
            approved_programs=None if policy.approved is None else len(policy.approved),
            sessions=len(self._sessions),
            handles=sum(service.handle_count for service in self._sessions),
            running=sum(service.running_count for service in self._sessions),
            program_bytes=self.budget.programs.size,
            value_bytes=self.budget.used_bytes,
            cache_bytes=sum(cache.size for cache in caches),
            cache_entries=sum(map(len, caches)),
        )

    @property
    def _cache_bytes(self) -> int:
        return min(self.cache_bytes, self.budget.max_bytes // 4)


class _Session(NamedTuple):
    guard: Guard
    cache: SiteCache


def _is_busy(service: Service) -> bool:
    return bool(service.running_count) or time.monotonic() < service.last_active + _QUIET_SECONDS


def _describe(name: str, table: Table) -> pb.WorkerStatus.Dataset:
    columns = [pb.WorkerStatus.Column(name=key, type=type_) for key, type_ in table.schema.items()]
    return pb.WorkerStatus.Dataset(name=name, clients=len(table.ids), columns=columns)
