"""Follows the addresses of a name, through the system's resolver."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Iterable

from warmroute.discovery.source import DiscoveryError, Endpoint, Listing, Source

_POLL_SECONDS = 2.0
# One answer can be partial, so an address has to be missing from two.
_GRACE_SECONDS = 1.5 * _POLL_SECONDS
# A service with no members has no name, but a resolver in trouble can say the same.
_NO_NAME_GRACE_SECONDS = 30.0
_NO_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


async def listings(source: Source) -> AsyncGenerator[Listing]:
    while True:
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                source.name, None, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG
            )
        except OSError as error:
            if error.errno not in _NO_NAME:
                raise DiscoveryError(f"DNS does not answer: {error.strerror}") from None
            yield Listing([], _NO_NAME_GRACE_SECONDS, f"{source.name} has no address")
        else:
            yield read_addresses(source, (str(entry[4][0]) for entry in found))
        await asyncio.sleep(_POLL_SECONDS)


def read_addresses(source: Source, addresses: Iterable[str]) -> Listing:
    """DNS does not say which A and AAAA records are one machine, so only one kind is used."""
    distinct = set(addresses)
    chosen = {address for address in distinct if ":" not in address} or distinct
    urls = sorted(source.url(address, source.port) for address in chosen)
    return Listing([Endpoint(url, source.name_for(url)) for url in urls], _GRACE_SECONDS)
