"""How a worker meets its drivers: by listening, or by dialling. And how to ask for its status."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedra.errors import FedraError, RefusedError, WorkerError
from fedra.executors import tasks
from fedra.executors.federating.fleet import backoff
from fedra.executors.remote import greeting, transport
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.executors.remote.listener import LONGEST_REDIAL_PAUSE
from fedra.serialization import worker_pb2 as pb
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

    async def session(context: transport.Context) -> None:
        async with GrpcLink.over(context) as link:
            driver = transport.certified_name(context, "driver")
            try:
                await greeting.listen_for_hello(
                    link, context, "driver", must_be_certified=is_mutual, timeout=timeout
                )
                worker.check_vacancy()
            except WorkerError:
                return
            except FedraError as error:
                _log.warning("Refused %s. %s", context.peer(), error.message)
                Audit(worker.audit_file, driver, context.peer()).record(
                    "refused", reason=error.message
                )
                await greeting.refuse(link, error.message)
                return
            link.send(worker.hello())
            await worker.serve(link, driver, context.peer())

    async def status(_: Any, context: transport.Context) -> bytes:
        if is_mutual and transport.certified_name(context, "driver") is None:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, "The certificate is not a driver's."
            )
        try:
            rights = worker.site.rights_of(transport.certified_name(context, "driver"))
        except RefusedError as error:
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


@contextlib.asynccontextmanager
async def dialling(
    worker: Worker, address: Address, credentials: Credentials | None, timeout: float
) -> AsyncIterator[None]:
    """Keeps a session with the driver at an address, whenever there is one, within the block."""
    task = asyncio.create_task(_keep_dialling(worker, address, credentials, timeout))
    try:
        yield
    finally:
        await tasks.cancel([task])


async def status_of(
    address: Address, credentials: Credentials | None, timeout: float
) -> pb.WorkerStatus:
    try:
        async with (
            asyncio.timeout(timeout),
            transport.channel_to(address, "worker", credentials, timeout) as (channel, _),
        ):
            ask: Any = channel.unary_unary(f"/{_SERVICE}/Status")
            return pb.WorkerStatus.FromString(await ask(b""))
    except TimeoutError:
        raise WorkerError(f"{address} did not answer within {timeout:g} s.") from None
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.PERMISSION_DENIED:
            raise RefusedError(str(error.details())) from None
        raise greeting.unreachable(address, "worker", credentials, str(error.details())) from None


async def _keep_dialling(
    worker: Worker, address: Address, credentials: Credentials | None, timeout: float
) -> None:
    pauses, reported = backoff(LONGEST_REDIAL_PAUSE), None
    while not worker.is_draining:
        try:
            async with greeting.dial(address, "driver", worker.hello(), credentials, timeout) as (
                link,
                driver,
            ):
                pauses, reported = backoff(LONGEST_REDIAL_PAUSE), None
                await worker.serve(link, driver.name if credentials else None, str(address))
        except (FedraError, OSError) as error:
            if str(error) != reported:
                level = logging.INFO if isinstance(error, WorkerError) else logging.WARNING
                _log.log(level, "%s Dialling again until that changes.", reported := str(error))
        await asyncio.sleep(next(pauses))
