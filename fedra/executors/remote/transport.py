"""gRPC channels and servers, as both ends set them up."""

import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import attrs
import grpc

from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, Party, Role, dns_name
from fedra.executors.remote.grpc_link import MAX_FRAME_BYTES
from fedra.executors.remote.probing import probe
from fedra.executors.remote.proxies import Proxy

Context = grpc.aio.ServicerContext[Any, Any]

_log = logging.getLogger("fedra")


def service_of(role: Role) -> str:
    return f"fedra.v1.{role.capitalize()}"


@contextlib.asynccontextmanager
async def channel_to(
    address: Address,
    role: Role,
    credentials: Credentials | None,
    timeout: float,
    proxy: Proxy | None = None,
) -> AsyncIterator[tuple[grpc.aio.Channel, Party | None]]:
    """A channel to a party of the given role, and who its certificate proves it to be."""
    options = [
        *_options(timeout),
        ("grpc.enable_http_proxy", 0),
        *(proxy.channel_options(address) if proxy else ()),
        # A shared subchannel would remember its failures, and back off for up to minutes.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    target = f"dns:///{proxy.address if proxy else address}"
    party = await probe(address, role, credentials, proxy) if credentials or proxy else None
    if credentials and party:
        options.append(("grpc.ssl_target_name_override", dns_name(party.name, role)))
        tls = credentials.files.for_channel(party.certificate)
        channel = grpc.aio.secure_channel(target, tls, options)
    else:
        channel = grpc.aio.insecure_channel(target, options)
    async with channel:
        yield channel, party


def server_at(
    address: Address, credentials: Credentials | None, timeout: float, *, is_mutual: bool = True
) -> tuple[grpc.aio.Server, Address]:
    """A server that is not started yet, and the address that it got."""
    # With port reuse, two workers could share a port unnoticed.
    server = grpc.aio.server(options=[*_options(timeout), ("grpc.so_reuseport", 0)])
    try:
        with _without_ipv6(address) as target:
            if credentials is None:
                port = server.add_insecure_port(target)
            else:
                port = server.add_secure_port(target, credentials.for_server(is_mutual=is_mutual))
    except RuntimeError:
        raise WorkerError(
            f"Cannot listen on {address}: the port is taken, or the host is not this machine."
        ) from None
    if address.wildcard_version == 6:
        _log.warning("Listening on [::] opens port %d for IPv4 too, on every interface.", port)
    return server, attrs.evolve(address, port=port)


@contextlib.contextmanager
def _without_ipv6(address: Address) -> Iterator[str]:
    """Gives what gRPC should bind within the block, so that 0.0.0.0 opens no IPv6 port.

    gRPC has no option for that. But it settles for IPv4 if the port is taken for IPv6.
    """
    with contextlib.ExitStack() as stack:
        if address.wildcard_version == 4 and socket.has_dualstack_ipv6():
            if not address.port:
                with _listener(0, for_ipv4_too=True) as trial:
                    address = attrs.evolve(address, port=trial.getsockname()[1])
            with contextlib.suppress(OSError):  # Then gRPC cannot have it either.
                stack.enter_context(_listener(address.port, for_ipv4_too=False))
        yield str(address)


def _listener(port: int, *, for_ipv4_too: bool) -> socket.socket:
    return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=for_ipv4_too)


def add_service(
    server: grpc.aio.Server,
    role: Role,
    session: Callable[[Context], Awaitable[None]],
    **methods: Any,
) -> None:
    async def handle(_: Any, context: Context) -> None:
        await session(context)

    handlers = {"Session": grpc.stream_stream_rpc_method_handler(handle), **methods}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service_of(role), handlers)]
    )


def certified_caller(context: Context, role: Role, credentials: Credentials) -> Party:
    """The caller of a server with mutual TLS. It is refused unless its certificate will do."""
    from fedra.executors.remote.trust import Certificate  # It loads slowly.

    (pem,) = context.auth_context()["x509_pem_cert"]
    if (party := Party.holding(Certificate.all_in(pem)[0], role)) is None:
        raise RefusedError(f"The certificate is not a {role}'s.")
    credentials.follow_folder()
    credentials.admit(party)
    return party


def _options(timeout: float) -> list[tuple[str, Any]]:
    # gRPC answers pings on threads of its own, so they show that a peer lives however busy it is.
    # A link keeps pace with its receiver, so that they do not wait behind a large transfer.
    interval, patience = (
        min(max(int(1000 * timeout * share), 50), 2**30) for share in (0.25, 0.75)
    )
    return [
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
        # With these, a large tensor does not wait for the receiver after each chunk.
        ("grpc.http2.max_frame_size", MAX_FRAME_BYTES),
        ("grpc.http2.lookahead_bytes", 2 * MAX_FRAME_BYTES),
    ]
