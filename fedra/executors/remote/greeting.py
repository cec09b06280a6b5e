"""How a session opens: the end that dialled says hello, and the other answers or refuses."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

from fedra.errors import RefusedError, WorkerError, WorkerLostError
from fedra.executors.federating.worker_proxy import REVISION
from fedra.executors.remote import transport
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import NAME_PATTERN, Credentials, Role
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.executors.remote.link import Link
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import printable
from fedra.version import __version__

PROTOCOL = 1
_MAX_HELLO_BYTES = 2**16


def hello(**fields: Any) -> pb.Hello:
    return pb.Hello(protocol=PROTOCOL, revision=REVISION, version=__version__, **fields)


@contextlib.asynccontextmanager
async def dial(
    address: Address, role: Role, own: pb.Hello, credentials: Credentials | None, timeout: float
) -> AsyncIterator[tuple[Link, pb.Hello]]:
    """Opens a session with a party of the given role. Gives the link, and that party's hello."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(timeout):
                channel, name = await stack.enter_async_context(
                    transport.channel_to(address, role, credentials, timeout)
                )
                call: Any = channel.stream_stream(f"/{transport.service_of(role)}/Session")()
                link = await stack.enter_async_context(GrpcLink.over(call))
                link.send(own)
                answer, _ = await link.receive(pb.Hello, _MAX_HELLO_BYTES)
        except TimeoutError:
            raise WorkerError(f"{address} did not answer within {timeout:g} s.") from None
        except WorkerLostError as error:
            raise unreachable(address, role, credentials, error.message) from None
        if answer.refusal:
            raise RefusedError(printable(answer.refusal))
        yield link, _checked(answer, name)


async def listen_for_hello(
    link: Link, context: transport.Context, role: Role, *, must_be_certified: bool, timeout: float
) -> pb.Hello:
    """The hello of a caller that should have the given role. It is refused if it will not do."""
    try:
        async with asyncio.timeout(timeout):
            greeting, _ = await link.receive(pb.Hello, _MAX_HELLO_BYTES)
    except TimeoutError:
        raise RefusedError(f"No hello came within {timeout:g} s.") from None
    name = transport.certified_name(context, role)
    if must_be_certified and name is None:
        raise RefusedError(f"The certificate is not a {role}'s.")
    return _checked(greeting, name)


async def refuse(link: Link, reason: str) -> None:
    link.send(hello(refusal=reason))
    await link.flush(patience=1)


def unreachable(
    address: Address, role: Role, credentials: Credentials | None, cause: str
) -> WorkerError:
    hint = "" if credentials else ", and whether it needs credentials"
    return WorkerError(
        f"Cannot reach {address}. Check that a {role} listens there{hint}. ({cause})"
    )


def _checked(greeting: pb.Hello, certified_name: str | None) -> pb.Hello:
    if greeting.protocol != PROTOCOL:
        raise RefusedError(
            f"Fedra {printable(greeting.version):.40} speaks protocol {greeting.protocol}, and "
            f"Fedra {__version__} speaks protocol {PROTOCOL}. Upgrade the older one."
        )
    greeting.name = certified_name or greeting.name
    if greeting.name and not re.fullmatch(NAME_PATTERN, greeting.name):
        raise RefusedError(f"{greeting.name!r:.80} is not a valid name.")
    return greeting
