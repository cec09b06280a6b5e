"""What runs inside a Ray actor: a device, its share of the files, and one driver's session."""

import asyncio
import os
import secrets
import weakref

import numpy as np
import ray

from fedra.backends import registry
from fedra.backends.tensorflow.importing import keep_tensorflow_alone
from fedra.data.site_functions.peers import Offer, PairWithOffer
from fedra.data.tables.file_shares import read_shares
from fedra.data.tables.table import Table
from fedra.errors import BackendError, FedraError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import CallContext
from fedra.executors.device.program_memory import DEFAULT_MAX_BYTES, ProgramMemory
from fedra.executors.protocol import Callee
from fedra.executors.ray.links import UNLIMITED, Envelope, LinkToDriver, Returned, summary_of
from fedra.executors.ray.object_store import Arrays
from fedra.executors.ray.start_up import Greeting, Settings
from fedra.executors.remote import encoding
from fedra.serialization import stored_pb2
from fedra.serialization.buffers import Buffers
from fedra.serialization.failures import encode_error
from fedra.serialization.values import decode_value
from fedra.values.value import Value
from fedra.version import __version__
from fedra.worker.budget import Budget
from fedra.worker.service import Service
from fedra.worker.site_device import SiteDevice
from fedra.worker.state_store import StateStore


class Actor:
    """A worker for simulations. It has no guard, since its data is the driver's own.

    Ray runs the methods on one event loop, so it answers while its device works.
    """

    _device: "_ActorDevice"
    _link: LinkToDriver
    _service: Service

    def __init__(self) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Ray copies each line to the driver.
        keep_tensorflow_alone()
        self._token: str | None = None
        self._serving: asyncio.Task[None] | None = None
        self._datasets: dict[str, Table] = {}
        self._stamps: dict[str, tuple[int, int]] | None = None
        self._budget = Budget(UNLIMITED, UNLIMITED, UNLIMITED)
        self._budget.programs = ProgramMemory(lambda: DEFAULT_MAX_BYTES)

    async def version(self) -> str:
        return __version__

    async def greet(self, settings: Settings) -> Greeting | bytes:
        """Gets ready, and starts a new session. Gives an encoded error if it cannot."""
        if self._stamps is None:
            try:
                self._stamps = await asyncio.to_thread(self._set_up, settings)
            except FedraError as error:
                return encode_error(error).SerializeToString()
        await tasks.cancel(filter(None, [self._serving]))
        self._token, self._link = secrets.token_hex(16), LinkToDriver()
        self._serving = asyncio.create_task(self._serve(self._link))
        backends = map(registry.announcement, registry.available(self._device.backends))
        return Greeting(self._token, list(backends), self._stamps)

    async def client_ids(self, dataset: str) -> np.ndarray:
        return self._datasets[dataset].ids

    async def heartbeat(self, token: str) -> bool:
        """Whether the session with this token is still open."""
        return token == self._token

    async def compute(self, envelope: Envelope) -> Returned:
        if envelope.token != self._token:
            raise WorkerLostError("It has restarted, and its values are gone.")
        return await self._link.exchange(envelope)

    async def offered(self, ticket: str) -> Returned:
        """Gives a peer the value that was offered under a ticket, if it is still here."""
        if self._token is None or (value := self._device.offers.get(ticket)) is None:
            return None
        message, buffers = await encoding.encode(value)
        return message.SerializeToString(), Arrays.of(buffers)

    async def _serve(self, link: LinkToDriver) -> None:
        self._service = Service(
            link, self._device, self._budget, _admit, lambda: CallContext(backends=link.backends)
        )
        try:
            await self._service.run()
        finally:
            self._token = None
            link.end()

    def _set_up(self, settings: Settings) -> dict[str, tuple[int, int]]:
        backends = registry.to_backends(settings.backends)
        if not registry.available(backends):
            reasons = (f"{b.name}: {b.reason}" for b in backends if isinstance(b, registry.Missing))
            raise BackendError("\n  ".join(["None of the backends is available there.", *reasons]))
        self._datasets = {name: read_shares(shares) for name, shares in settings.datasets.items()}
        self._device = _ActorDevice(
            backends,
            threads=settings.threads,
            datasets=self._datasets,
            states=StateStore(settings.state_dir),
            programs=self._budget.programs,
        )
        self._device.offers = weakref.WeakValueDictionary()
        found = {str(s.path): s.path.stat() for each in settings.datasets.values() for s in each}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


class _ActorDevice(SiteDevice):
    """A device that can also exchange partial aggregates with other actors."""

    offers: weakref.WeakValueDictionary[str, Value]

    async def _call(self, function: Callee, argument: Value | None) -> Value:
        result = function.type_signature.result
        if isinstance(function, Offer) and argument:
            self.offers[function.ticket] = argument
            return Value(result, [])
        if isinstance(function, PairWithOffer) and argument:
            own, other, size = argument.element(0), await _fetch(function), function.state_size
            captured = argument.parts[len(own.parts) :]
            return Value(result, [*own.parts[-size:], *other.parts[-size:], *captured])
        return await super()._call(function, argument)


async def _fetch(offer: PairWithOffer) -> Value:
    try:
        peer = await asyncio.to_thread(ray.get_actor, offer.peer_address)
        returned = await peer.offered.remote(offer.ticket)
    except (ray.exceptions.RayError, ValueError) as error:
        raise WorkerLostError(f"A peer did not give its aggregate. {summary_of(error)}") from None
    if returned is None:
        raise WorkerLostError("A peer has restarted, and its aggregate is gone.")
    message, arrays = returned
    buffers = Buffers(array.data for array in arrays.items)
    return await asyncio.to_thread(decode_value, stored_pb2.Value.FromString(message), buffers)


async def _admit(content: Value | Callee) -> Value | Callee:
    return content
