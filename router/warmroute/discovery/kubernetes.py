"""Follows a Service's EndpointSlices: one list, then watches from where that left off."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from warmroute.discovery.access import Access, load_access
from warmroute.discovery.slices import Metadata, Slice, read_slices
from warmroute.discovery.source import DiscoveryError, Listing, Source

# The server ends each watch after this long, so one that outlasts it is on a dead connection.
_WATCH_SECONDS = 30
_ANSWER_SECONDS = 10
# An event is one line, and holds a slice of up to 1,000 endpoints.
_LINE_BYTES = 4 << 20
# Keeps a server that ends every watch at once from being hammered.
_PAUSE_SECONDS = 0.2
_GONE = 410


class _Expired(Exception):
    """The server no longer has the changes since our version."""


class _List(msgspec.Struct):
    metadata: Metadata
    items: list[Slice] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


async def listings(source: Source) -> AsyncGenerator[Listing]:
    try:
        async with aiohttp.ClientSession(read_bufsize=_LINE_BYTES) as session:
            service = _Service(source, session)
            while True:
                yield await service.list()
                with suppress(_Expired):
                    async with aclosing(service.watch()) as changes:
                        async for listing in changes:
                            yield listing
                await asyncio.sleep(_PAUSE_SECONDS)
    except TimeoutError:
        raise DiscoveryError("the Kubernetes API does not answer") from None
    except aiohttp.ClientConnectorError as error:
        # Its own message differs at each try, and so would be logged at each.
        where = f"{error.host}:{error.port}"
        raise DiscoveryError(
            f"cannot reach the Kubernetes API at {where}: {error.os_error}"
        ) from None
    except aiohttp.ClientPayloadError:
        raise DiscoveryError("the connection to the Kubernetes API broke") from None
    except (aiohttp.ClientError, HttpProcessingError) as error:
        raise DiscoveryError(f"cannot reach the Kubernetes API: {error}") from None
    except msgspec.DecodeError as error:
        raise DiscoveryError(f"the answer is not the Kubernetes API's: {error}") from None


class _Service:
    def __init__(self, source: Source, session: aiohttp.ClientSession) -> None:
        self._source = source
        self._session = session
        self._access: Access | None = None
        self._slices: dict[str, Slice] = {}
        self._version = ""

    async def list(self) -> Listing:
        """Replaces all that we knew, since deletions that a watch missed are never told."""
        async with self._get({}, _ANSWER_SECONDS) as body:
            found = msgspec.json.decode(await body.read(), type=_List)
        self._version = found.metadata.resource_version
        return self._replace({each.metadata.name: each for each in found.items or ()})

    async def watch(self) -> AsyncGenerator[Listing]:
        while True:
            query = {"watch": "true", "allowWatchBookmarks": "true"}
            query |= {"resourceVersion": self._version, "timeoutSeconds": str(_WATCH_SECONDS)}
            async with self._get(query, _WATCH_SECONDS + _ANSWER_SECONDS) as lines:
                async for line in lines:
                    if listing := self._apply(msgspec.json.decode(line, type=_Event)):
                        yield listing
            await asyncio.sleep(_PAUSE_SECONDS)

    def _apply(self, event: _Event) -> Listing | None:
        """None if no slice changed."""
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            raise _failure(status.code, status.message, self._source, watching=True)
        changed = msgspec.json.decode(event.object, type=Slice)
        self._version = changed.metadata.resource_version
        if event.type == "BOOKMARK":
            return None
        slices = self._slices | {changed.metadata.name: changed}
        if event.type == "DELETED":
            del slices[changed.metadata.name]
        return self._replace(slices)

    def _replace(self, slices: dict[str, Slice]) -> Listing:
        deleted = [each for name, each in self._slices.items() if name not in slices]
        self._slices = slices
        return read_slices(self._source, slices.values(), deleted)

    @asynccontextmanager
    async def _get(
        self, query: dict[str, str], seconds: float
    ) -> AsyncIterator[aiohttp.StreamReader]:
        if self._access is None or time.time() >= self._access.good_until:
            self._access = await asyncio.to_thread(load_access, os.environ)
        access, source = self._access, self._source
        async with self._session.get(
            f"{access.server}/apis/discovery.k8s.io/v1/namespaces/{source.namespace}/endpointslices",
            params=query | {"labelSelector": f"kubernetes.io/service-name={source.name}"},
            headers=access.headers | {"User-Agent": "warmroute", "Connection": "close"},
            ssl=access.tls,
            server_hostname=access.server_name,
            proxy=access.proxy,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_ANSWER_SECONDS),
        ) as response:
            if response.status != 200:
                status = _Status()
                with suppress(msgspec.DecodeError):
                    status = msgspec.json.decode(await response.read(), type=_Status)
                raise _failure(response.status, status.message, source, "watch" in query)
            yield response.content


def _failure(code: int, message: str, source: Source, watching: bool) -> Exception:
    if code == _GONE and watching:
        return _Expired()
    advice = {
        401: "The token or certificate has expired, or is for another cluster",
        403: f"It needs a Role in {source.namespace} that allows list and watch on "
        "endpointslices in the group discovery.k8s.io",
        404: "The server's address is wrong, or it is older than Kubernetes 1.21",
    }
    answer = f"the Kubernetes API answered {code} {message[:400]}".rstrip(". ")
    return DiscoveryError(f"{answer}. {advice[code]}" if code in advice else answer)
