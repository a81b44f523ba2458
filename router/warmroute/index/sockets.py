"""ZMQ sockets towards vLLM's event publishers."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from warmroute.index.follower import Batch
from warmroute.index.inlet import Inlet

_END_OF_REPLAY = b"\xff" * 8
_REPLAY_SILENCE_MS = 2000
# Two for each worker. ZMQ's own limit is 1,023.
_MAX_SOCKETS = 16_384
_ANY_HOST = ("*", "0.0.0.0", "::")


@dataclass(frozen=True, slots=True)
class EventSource:
    """A publisher as `/kv_event_sources` describes it, and the host of its worker."""

    host: str
    endpoint: str
    replay_endpoint: str | None
    topic: str

    @property
    def names_host(self) -> bool:
        """Whether this may be the form in which the worker connects and the router binds."""
        parts = urlsplit(self.endpoint)
        return parts.scheme == "tcp" and parts.hostname not in _ANY_HOST


class EventSockets:
    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        self._context.setsockopt(zmq.LINGER, 0)
        self._inlets: dict[str, Inlet] = {}

    def close(self) -> None:
        for inlet in self._inlets.values():
            inlet.close()
        self._context.destroy()

    @asynccontextmanager
    async def listen(
        self, source: EventSource, deliver: Callable[[Batch], None]
    ) -> AsyncIterator[None]:
        address = await _resolve(source.endpoint, source.host)
        if address not in self._inlets:
            self._inlets[address] = Inlet(self._open(address, may_bind=source.names_host))
        inlet = self._inlets[address]
        inlet.topics[deliver] = source.topic.encode()
        try:
            yield
        finally:
            del inlet.topics[deliver]
            if not inlet.topics:
                self._inlets.pop(address).close()

    @asynccontextmanager
    async def subscribe(self, source: EventSource) -> AsyncIterator[asyncio.Queue[Batch]]:
        queue: asyncio.Queue[Batch] = asyncio.Queue()
        async with self.listen(source, queue.put_nowait):
            yield queue

    async def replay(self, source: EventSource, start: int) -> list[Batch] | None:
        """The batches from `start` that the worker still has, or None if it cannot be asked."""
        if source.replay_endpoint is None:
            return None
        address = await _resolve(source.replay_endpoint, source.host)
        # A socket per replay, so that a late answer cannot be taken for the next one's.
        with self._context.socket(zmq.DEALER) as dealer:
            dealer.setsockopt(zmq.IPV6, _is_ipv6(address))
            dealer.setsockopt(zmq.RCVHWM, 0)
            dealer.connect(address)
            await dealer.send_multipart([b"", start.to_bytes(8)])
            batches: list[Batch] = []
            while await dealer.poll(_REPLAY_SILENCE_MS):
                *_, sequence, payload = [b"", *await dealer.recv_multipart()]
                if sequence == _END_OF_REPLAY:
                    return batches
                batches.append(Batch(int.from_bytes(sequence), payload))
                await asyncio.sleep(0)
            return batches or None

    def _open(self, address: str, may_bind: bool) -> "zmq.Socket[bytes]":
        sub: zmq.Socket[bytes] = zmq.Socket(self._context, zmq.SUB)
        sub.setsockopt(zmq.LINGER, 0)
        sub.setsockopt(zmq.IPV6, _is_ipv6(address))
        sub.subscribe(b"")
        # Without these, a node that vanishes leaves a dead connection open for good.
        sub.setsockopt(zmq.TCP_KEEPALIVE, 1)
        sub.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 10)
        sub.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 5)
        # A named host is where the worker connects to, or where it bound a port of its own
        # choice. vLLM reports both alike; only the first is free for us to bind.
        if may_bind:
            try:
                sub.bind(address)
                return sub
            except zmq.ZMQError:
                pass
        sub.connect(address)
        return sub


def _is_ipv6(address: str) -> bool:
    return address.startswith("tcp://[")


async def _resolve(endpoint: str, worker_host: str) -> str:
    """The endpoint with a numeric host, since ZMQ binds no names."""
    parts = urlsplit(endpoint)
    if parts.scheme != "tcp":
        return endpoint
    host = worker_host if parts.hostname in _ANY_HOST else parts.hostname
    found = await asyncio.get_running_loop().getaddrinfo(host, parts.port, type=socket.SOCK_STREAM)
    # vLLM's `*` listens on IPv4 alone, so that family goes first.
    family, *_, (address, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return f"tcp://{address if family == socket.AF_INET else f'[{address}]'}:{parts.port}"
