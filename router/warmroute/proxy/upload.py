"""Reads a request's body, within the limits on its size and on the client's silence."""

import asyncio
import codecs

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from warmroute.proxy.errors import ApiError

# Without it, a client that vanishes would keep its place among its tenant's requests for good.
SILENCE_SECONDS = 30.0
_READ_BYTES = 1 << 20


async def read_body(request: web.Request, max_bytes: int) -> bytes:
    """`request.read` would copy each byte twice, and wait for ever."""
    content, chunks, size = request.content, [], 0
    content.set_read_chunk_size(_READ_BYTES)
    try:
        while max(size, request.content_length or 0) <= max_bytes and not content.at_eof():
            if not (chunk := content.read_nowait()):
                async with asyncio.timeout(SILENCE_SECONDS):
                    chunk = await content.readany()
            chunks.append(chunk)
            size += len(chunk)
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise ApiError(400, f"the body could not be read: {error}") from None
    except TimeoutError:
        reason = f"the body is incomplete, and nothing valid has arrived for {SILENCE_SECONDS:g} s"
        raise ApiError(408, reason) from None
    if max(size, request.content_length or 0) > max_bytes:
        reason = f"the body is larger than the limit of {max_bytes} bytes (max_body_bytes)"
        raise ApiError(413, reason)
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)
