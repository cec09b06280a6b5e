"""How a worker listens for drivers, and how to ask such a worker for its status."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedra.errors import FedraError, RefusedError, WorkerError
from fedra.executors.remote import greeting, transport
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, LapsedError, Party
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import printable
from fedra.worker.audit import Audit
from fedra.worker.worker import Worker

_SERVICE = transport.service_of("worker")

_log = logging.getLogger("fedra.worker")


@contextlib.asynccontextmanager
async def listening(
    worker: Worker,
    address: Address,
    credentials: Credentials | None,
    *,
    any_driver: bool,
    timeout: float,
) -> AsyncIterator[Address]:
    """Serves within the block. Gives the address that it got."""
    is_mutual = credentials is not None and not any_driver
    # What a driver's certificate is checked against, if it needs one.
    trust = credentials if is_mutual else None

    def record_refusal(error: FedraError, driver: Party | None, peer: str) -> None:
        driver = error.party if isinstance(error, LapsedError) else driver
        _log.warning("Refused %s. %s", peer, error.message)
        audit = Audit(worker.audit_file, driver.name if driver else None, peer)
        audit.record("refused", reason=error.message)

    async def session(context: transport.Context) -> None:
        driver, peer = None, context.peer()
        async with GrpcLink.over(context) as link:
            try:
                _, driver = await greeting.listen_for_hello(link, context, "driver", trust, timeout)
                worker.check_vacancy()
            except WorkerError:
                return
            except FedraError as error:
                record_refusal(error, driver, peer)
                await greeting.refuse(link, error.message)
                return
            greeting.say_hello(link, worker.hello(), timeout)
            try:
                async with greeting.trusting(driver, trust):
                    await worker.serve(link, driver.name if driver else None, peer)
            except LapsedError as error:
                record_refusal(error, driver, peer)

    async def status(_: Any, context: transport.Context) -> bytes:
        driver = None
        try:
            driver = transport.certified_caller(context, "driver", trust) if trust else None
            rights = worker.site.rights_of(driver.name if driver else None)
        except RefusedError as error:
            record_refusal(error, driver, context.peer())
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, error.message)
        return worker.status(rights).SerializeToString()

    server, bound = transport.server_at(address, credentials, timeout, is_mutual=is_mutual)
    transport.add_service(
        server, "worker", session, Status=grpc.unary_unary_rpc_method_handler(status)
    )
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    worker.before_draining.append(checks.enter_graceful_shutdown)
    await server.start()
    try:
        yield bound
    finally:
        await server.stop(None)


async def status_of(
    address: Address, credentials: Credentials | None, timeout: float
) -> pb.WorkerStatus:
    try:
        async with (
            greeting.answered_within(timeout, address),
            transport.channel_to(address, "worker", credentials, timeout) as (channel, _),
        ):
            ask: Any = channel.unary_unary(f"/{_SERVICE}/Status")
            return pb.WorkerStatus.FromString(await ask(b""))
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.PERMISSION_DENIED:
            raise RefusedError(printable(str(error.details()))) from None
        raise greeting.unreachable(address, "worker", credentials, str(error.details())) from None
