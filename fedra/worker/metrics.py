"""Serves a worker's metrics for Prometheus. They count events and resources, and never rows."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import attrs
import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fedra.executors.remote.addresses import Address
from fedra.serialization import worker_pb2 as pb
from fedra.worker import site_privacy
from fedra.worker.approvals import Approvals
from fedra.worker.worker import Worker

_PATIENCE = 10.0
# The fields of a worker's status that are gauges, each with its name and its meaning.
_GAUGES = {
    "sessions": ("sessions", "The drivers that are connected."),
    "running": ("running_requests", "The requests that are being answered."),
    "handles": ("handles", "The values and calls that drivers refer to."),
    "value_bytes": ("value_bytes", "The size of what drivers keep here."),
    "program_bytes": ("program_bytes", "An estimate of the size of compiled programs."),
    "cache_bytes": ("cache_bytes", "The size of the cached results."),
}


@contextlib.asynccontextmanager
async def serving(worker: Worker, address: Address) -> AsyncIterator[Address]:
    """Answers HTTP requests within the block. Gives the address that it got."""
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    registry.register(_Collector(worker, asyncio.get_running_loop()))
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise OSError(f"Cannot serve metrics on {address}: {error.strerror}.") from None
    try:
        yield attrs.evolve(address, port=server.server_port)
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


@attrs.frozen(eq=False)
class _Collector:
    """Prometheus's server calls it on a thread of its own."""

    worker: Worker
    loop: asyncio.AbstractEventLoop

    def collect(self) -> Iterator[Metric]:
        status, events = asyncio.run_coroutine_threadsafe(self._read(), self.loop).result(_PATIENCE)
        info = GaugeMetricFamily("fedra_worker_info", "Always 1.", labels=["name", "version"])
        info.add_metric([status.name, status.version], 1)
        yield info
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"fedra_{name}", meaning, getattr(status, field))
        counter = CounterMetricFamily("fedra_events", "The audit log's events.", labels=["event"])
        for event, count in events.items():
            counter.add_metric([event], count)
        yield counter
        yield from self._of_ledger()

    async def _read(self) -> tuple[pb.WorkerStatus, dict[str, int]]:
        return self.worker.status(), dict(self.worker.audit_file.counts)

    def _of_ledger(self) -> Iterator[Metric]:
        ledger, policy = self.worker.ledger, self.worker.site.general.policy
        if ledger is None or not ledger.path.exists():
            return
        pending = sum(each.status == "pending" for each in Approvals(ledger).requests())
        yield GaugeMetricFamily("fedra_pending_requests", "The requests for approval.", pending)
        if terms := policy.privacy:
            spent = site_privacy.epsilon_of(site_privacy.releases_in(ledger), terms.delta)
            yield GaugeMetricFamily("fedra_epsilon_spent", "The privacy that is spent.", spent)
            yield GaugeMetricFamily("fedra_epsilon_budget", "The privacy budget.", terms.epsilon)
