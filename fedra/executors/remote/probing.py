"""A trial connection, which finds out who listens at an address before gRPC dials it.

gRPC does not show the connecting end the other's certificate, and does not say why a handshake
failed or a proxy refused.
"""

import asyncio
import ssl

from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, Party, Role
from fedra.executors.remote.proxies import Proxy


async def probe(
    address: Address, role: Role, credentials: Credentials | None, proxy: Proxy | None
) -> Party | None:
    """Gives the party at an address if the two ends trust each other, or None without TLS."""
    reader, writer = await (proxy.tunnel_to(address) if proxy else _connect(address))
    try:
        if credentials is None:
            return None
        credentials.follow_folder()
        party = await _shake_hands(writer, address, role, credentials)
        credentials.admit(party)
        # In TLS 1.3 a server turns a client's certificate down only after the handshake.
        if not await _has_data(reader):
            raise RefusedError(
                f"The {role} at {address} did not accept this end's certificate, "
                "or its lack of one. Use credentials from the same authority."
            )
        return party
    finally:
        writer.transport.abort()


async def _connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    try:
        return await asyncio.open_connection(address.host, address.port)
    except OSError as error:
        raise WorkerError(f"Cannot reach {address}: {error.strerror or error}.") from None


async def _shake_hands(
    writer: asyncio.StreamWriter, address: Address, role: Role, credentials: Credentials
) -> Party:
    from fedra.executors.remote.trust import Certificate  # It loads slowly.

    try:
        await writer.start_tls(credentials.files.client_context, server_hostname=address.host)
    except ssl.SSLCertVerificationError as error:
        raise RefusedError(
            f"The certificate at {address} is not one that {credentials.folder / 'ca.crt'} "
            f"vouches for: {error.verify_message}."
        ) from None
    except OSError:
        raise WorkerError(
            f"{address} did not answer with TLS. Give both ends credentials, or neither."
        ) from None
    der = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    if (party := Party.holding(Certificate.from_der(der), role)) is None:
        raise RefusedError(f"The certificate at {address} is not a {role}'s.")
    return party


async def _has_data(reader: asyncio.StreamReader) -> bool:
    try:
        return bool(await reader.read(1))
    except OSError:
        return False
