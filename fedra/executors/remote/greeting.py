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
from fedra.executors.remote.credentials import NAME_PATTERN, Credentials, Party, Role
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.executors.remote.link import Link
from fedra.executors.remote.proxies import Proxy
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import printable
from fedra.version import __version__

PROTOCOL = 1
_MAX_HELLO_BYTES = 2**16


def hello(**fields: Any) -> pb.Hello:
    return pb.Hello(protocol=PROTOCOL, revision=REVISION, version=__version__, **fields)


@contextlib.asynccontextmanager
async def dial(
    address: Address,
    role: Role,
    own: pb.Hello,
    credentials: Credentials | None,
    timeout: float,
    proxy: Proxy | None = None,
) -> AsyncIterator[tuple[Link, pb.Hello]]:
    """Opens a session with a party of the given role. Gives the link, and that party's hello.

    If the party's certificate is revoked, the block is cancelled with a `LapsedError`.
    """
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with answered_within(timeout, address, proxy):
                channel, party = await stack.enter_async_context(
                    transport.channel_to(address, role, credentials, timeout, proxy)
                )
                call: Any = channel.stream_stream(f"/{transport.service_of(role)}/Session")()
                link = await stack.enter_async_context(GrpcLink.over(call))
                say_hello(link, own, timeout)
                answer = await _receive_hello(link, timeout)
        except WorkerLostError as error:
            raise unreachable(address, role, credentials, error.message) from None
        if answer.refusal:
            raise RefusedError(printable(answer.refusal))
        async with trusting(party, credentials):
            yield link, _checked(answer, party)


async def listen_for_hello(
    link: GrpcLink,
    context: transport.Context,
    role: Role,
    credentials: Credentials | None,
    timeout: float,
) -> tuple[pb.Hello, Party | None]:
    """The hello of a caller that should have the given role. It is refused if it will not do.

    With `credentials` the caller needs a certificate, and its holder is given too.
    """
    try:
        async with asyncio.timeout(timeout):
            greeting = await _receive_hello(link, timeout)
    except TimeoutError:
        raise RefusedError(f"No hello came within {timeout:g} s.") from None
    party = transport.certified_caller(context, role, credentials) if credentials else None
    return _checked(greeting, party), party


def say_hello(link: Link, own: pb.Hello, timeout: float) -> None:
    own.timeout = timeout
    link.send(own)


def trusting(
    party: Party | None, credentials: Credentials | None
) -> contextlib.AbstractAsyncContextManager[None]:
    """The scope of a session, which ends if the other end has a certificate and that is revoked."""
    return credentials.trusting(party) if credentials and party else contextlib.nullcontext()


@contextlib.asynccontextmanager
async def answered_within(
    timeout: float, address: Address, proxy: Proxy | None = None
) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        route = f" through {proxy}" if proxy else ""
        raise WorkerError(f"{address} did not answer{route} within {timeout:g} s.") from None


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


async def _receive_hello(link: GrpcLink, timeout: float) -> pb.Hello:
    greeting, _ = await link.receive(pb.Hello, _MAX_HELLO_BYTES)
    if greeting.timeout > 0:  # Earlier versions of Fedra leave it out, and answer no marks.
        link.keep_pace(min(timeout, greeting.timeout))
    return greeting


def _checked(greeting: pb.Hello, party: Party | None) -> pb.Hello:
    if greeting.protocol != PROTOCOL:
        raise RefusedError(
            f"Fedra {printable(greeting.version):.40} speaks protocol {greeting.protocol}, and "
            f"Fedra {__version__} speaks protocol {PROTOCOL}. Upgrade the older one."
        )
    greeting.name = party.name if party else greeting.name
    if greeting.name and not re.fullmatch(NAME_PATTERN, greeting.name):
        raise RefusedError(f"{greeting.name!r:.80} is not a valid name.")
    return greeting
