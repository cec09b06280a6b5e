"""What runs inside a Ray actor: a device, its share of the files, and what a driver left there."""

import asyncio
import functools
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra.backends import registry
from fedra.backends.tensorflow.importing import keep_tensorflow_alone
from fedra.data.tables.file_shares import FileShare, read_shares
from fedra.data.tables.table import Table
from fedra.errors import BackendError, FedraError, WorkerLostError
from fedra.executors import protocol
from fedra.executors.context import Recorder, call_context
from fedra.executors.federating.merging import COUNT
from fedra.executors.federating.worker_proxy import WorkerProxy
from fedra.executors.protocol import Callee
from fedra.executors.ray import messages
from fedra.executors.ray.messages import Greeting, Operation, Parcel, Reply, Request, Stored
from fedra.executors.tasks import Shared, concurrently, planned
from fedra.planner.stages import ServerStage
from fedra.serialization import stored_pb2, worker_pb2
from fedra.serialization.failures import encode_error
from fedra.serialization.programs import decode_definition
from fedra.serialization.site_functions import decode_site_function
from fedra.values.value import Value
from fedra.version import __version__
from fedra.worker.site_device import SiteDevice
from fedra.worker.state_store import StateStore


@attrs.frozen(kw_only=True)
class Settings:
    """All that an actor needs to start, or to start again."""

    backends: registry.BackendSpec
    threads: int
    datasets: Mapping[str, Sequence[FileShare]]
    state_dir: Path | None


class Actor:
    """Ray runs the methods on one event loop, so it answers while its device works."""

    _device: SiteDevice

    def __init__(self) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Ray copies each line to the driver.
        keep_tensorflow_alone()
        self._token: str | None = None
        self._datasets: dict[str, Table] = {}
        self._stamps: dict[str, tuple[int, int]] | None = None
        self._entries: dict[int, Shared[Any]] = {}
        self._deposits: dict[int, Parcel | Stored] = {}

    async def version(self) -> str:
        return __version__

    async def greet(self, settings: Settings) -> Greeting | bytes:
        """Gets ready, and forgets all earlier requests. Gives an encoded error if it cannot."""
        if self._stamps is None:
            try:
                self._stamps = await asyncio.to_thread(self._set_up, settings)
            except FedraError as error:
                return encode_error(error).SerializeToString()
        self._token, self._entries, self._deposits = secrets.token_hex(16), {}, {}
        backends = map(registry.announcement, registry.available(self._device.backends))
        return Greeting(self._token, list(backends), self._stamps)

    async def client_ids(self, dataset: str) -> np.ndarray:
        return self._datasets[dataset].ids

    async def heartbeat(self, token: str, released: Sequence[int]) -> bool:
        """Drops entries. Tells whether the actor still has the others."""
        for number in released:
            self._entries.pop(number, None)
            self._deposits.pop(number, None)
        return token == self._token

    async def compute(self, request: Request) -> Reply:
        with call_context(recorder=Recorder(), backends=request.backends) as call:
            try:
                if not await self.heartbeat(request.token, request.released):
                    raise WorkerLostError("It has restarted, and its values are gone.")
                for operation in request.operations:
                    self._register(operation)
                value = await messages.parcel_of(await self._entries[request.wanted].result())
            except FedraError as error:
                return Reply(call.recorder.stages, error=encode_error(error).SerializeToString())
        deposits = {o.id: self._deposits[o.id] for o in request.operations if o.kind == "deposit"}
        return Reply(call.recorder.stages, value, deposits)

    def _set_up(self, settings: Settings) -> dict[str, tuple[int, int]]:
        backends = registry.to_backends(settings.backends)
        if not registry.available(backends):
            reasons = (f"{b.name}: {b.reason}" for b in backends if isinstance(b, registry.Missing))
            raise BackendError("\n  ".join(["None of the backends is available there.", *reasons]))
        self._datasets = {name: read_shares(shares) for name, shares in settings.datasets.items()}
        self._device = SiteDevice(
            backends,
            threads=settings.threads,
            datasets=self._datasets,
            states=StateStore(settings.state_dir),
        )
        found = {str(s.path): s.path.stat() for each in settings.datasets.values() for s in each}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}

    def _register(self, operation: Operation) -> None:
        if operation.id not in self._entries:
            parents = [self._entries[number] for number in operation.parents]
            work = functools.partial(self._evaluate, operation, parents)
            self._entries[operation.id] = Shared(work)

    async def _evaluate(self, operation: Operation, parents: Sequence[Shared[Any]]) -> Any:
        entries = self._entries
        try:
            operands = await concurrently(parent.result() for parent in parents)
            return await self._apply(operation, operands)
        except Exception:
            # The next request that needs it brings it again, and may fare better.
            entries.pop(operation.id, None)
            raise

    async def _apply(self, operation: Operation, operands: Sequence[Any]) -> Value | Callee:
        detail = operation.detail
        match operation.kind:
            case "value":
                return await _value(detail)
            case "definition":
                parcel = await messages.delivered(detail)
                definition = stored_pb2.Definition.FromString(parcel.message)
                return await asyncio.to_thread(decode_definition, definition, parcel.buffers)
            case "view":
                parcel = await messages.delivered(detail)
                return decode_site_function(worker_pb2.Operation.View.FromString(parcel.message))
            case "stage":
                return (await planned(operands[0])).stages[detail]
            case "call":
                return await self._call(*operands)
            case "struct":
                return Value.of_elements(operands, protocol.struct_type(operands, detail))
            case "selection":
                return operands[0].element(detail)
            case "deposit":
                parcel = await messages.parcel_of(operands[0])
                self._deposits[operation.id] = await messages.shipped(parcel)
                return Value(COUNT, operands[0].parts[:1])
            case "merge":
                partials = await concurrently(map(_value, detail))
                return await self._merge(operands[0], partials, operands[1:])

    async def _merge(
        self, merge: ServerStage, partials: Sequence[Value], captured: Sequence[Value]
    ) -> Value:
        assert merge.type_signature.parameter is not None
        count, *state = partials[0].parts
        for partial in partials[1:]:
            parts = [*state, *partial.parts[1:], *(value.parts[0] for value in captured)]
            merged = await self._call(merge, Value(merge.type_signature.parameter, parts))
            count, state = np.asarray(count + partial.parts[0]), list(merged.parts)
        return Value(partials[0].type_signature, [count, *state])

    async def _call(self, function: Callee, argument: Value | None = None) -> Value:
        site = WorkerProxy("", self._device)
        try:
            return await site.result_of(function, argument)
        finally:
            site.release()


async def _value(shipment: Parcel | Stored) -> Value:
    parcel = await messages.delivered(shipment)
    return parcel.value() if isinstance(shipment, Parcel) else await asyncio.to_thread(parcel.value)
