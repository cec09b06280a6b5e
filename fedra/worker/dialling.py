"""How a worker meets a driver that listens: it dials it, directly or through a proxy, for ever."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import attrs

from fedra.errors import FedraError, WorkerError
from fedra.executors import tasks
from fedra.executors.federating.fleet import backoff
from fedra.executors.remote import greeting, probing
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, LapsedError
from fedra.executors.remote.listener import LONGEST_REDIAL_PAUSE
from fedra.executors.remote.proxies import Proxy
from fedra.worker.audit import Audit
from fedra.worker.worker import Worker

# How long a direct connection gets before a fallback proxy is used in its place.
_HEAD_START_SECONDS = 0.5

_log = logging.getLogger("fedra.worker")


@contextlib.asynccontextmanager
async def dialling(
    worker: Worker,
    address: Address,
    credentials: Credentials | None,
    timeout: float,
    proxy: Proxy | None = None,
) -> AsyncIterator[None]:
    """Keeps a session with the driver at an address, whenever there is one, within the block."""
    task = asyncio.create_task(_Dialler(worker, address, credentials, timeout, proxy).run())
    try:
        yield
    finally:
        await tasks.cancel([task])


@attrs.define
class _Dialler:
    """The loop that dials. A route is a proxy, or None for the direct way."""

    worker: Worker
    address: Address
    credentials: Credentials | None
    timeout: float
    proxy: Proxy | None
    _reported: dict[Proxy | None, str] = attrs.field(factory=dict, init=False)

    async def run(self) -> None:
        pauses = backoff(LONGEST_REDIAL_PAUSE)
        while not self.worker.is_draining:
            route = await self._choose_route()
            hello = self.worker.hello()
            try:
                async with greeting.dial(
                    self.address, "driver", hello, self.credentials, self.timeout, route
                ) as (link, driver):
                    pauses = backoff(LONGEST_REDIAL_PAUSE)
                    self._reported.clear()
                    if route:
                        _log.info("Reached %s through %s.", self.address, route)
                    name = driver.name if self.credentials else None
                    await self.worker.serve(link, name, str(self.address))
            except (FedraError, OSError) as error:
                self._report(error, route)
            await asyncio.sleep(next(pauses))

    async def _choose_route(self) -> Proxy | None:
        """With a fallback proxy, waits until a route is open, and prefers the direct one."""
        if self.proxy is None or not self.proxy.is_fallback:
            return self.proxy
        # They are tried side by side, since a firewall may leave either hanging until the timeout.
        direct = asyncio.create_task(self._wait_until_open(None))
        proxied = asyncio.create_task(self._wait_until_open(self.proxy, _HEAD_START_SECONDS))
        try:
            await asyncio.wait([direct, proxied], return_when=asyncio.FIRST_COMPLETED)
            if direct.done():
                return None
        finally:
            await tasks.cancel([direct, proxied])
        # The driver may have started between two direct tries.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_SECONDS):
                if await self._is_open(None):
                    return None
        return self.proxy

    async def _wait_until_open(self, route: Proxy | None, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        for pause in backoff(LONGEST_REDIAL_PAUSE):
            if await self._is_open(route):
                return
            await asyncio.sleep(pause)

    async def _is_open(self, route: Proxy | None) -> bool:
        try:
            async with greeting.answered_within(self.timeout, self.address, route):
                await probing.probe(self.address, "driver", self.credentials, route)
        except FedraError as error:
            self._report(error, route)
            return False
        return True

    def _report(self, error: Exception, route: Proxy | None) -> None:
        if self._reported.get(route) == str(error):
            return
        self._reported[route] = str(error)
        level = logging.INFO if isinstance(error, WorkerError) else logging.WARNING
        _log.log(level, "%s Dialling again until that changes.", error)
        if isinstance(error, LapsedError):
            audit = Audit(self.worker.audit_file, error.party.name, str(self.address))
            try:
                audit.record("refused", reason=error.message)
            except OSError as failure:
                _log.error("The audit log cannot be written: %s", failure)
