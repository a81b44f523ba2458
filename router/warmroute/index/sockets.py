"""ZMQ sockets towards vLLM's event publishers."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

import zmq
import zmq.asyncio

from warmroute.index.follower import Batch

_END_OF_REPLAY = b"\xff" * 8
_REPLAY_SILENCE_MS = 2000
# A full queue drops batches, which the next one reveals as a gap to replay.
_QUEUE_BATCHES = 10_000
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


class _Inlet:
    """One SUB socket. Workers that connect to the same address are told apart by topic."""

    def __init__(self, sub: zmq.asyncio.Socket) -> None:
        self.sub = sub
        self.queues: dict[asyncio.Queue[Batch], bytes] = {}
        self.task = asyncio.create_task(self._deliver())

    async def _deliver(self) -> None:
        while True:
            frames = await self.sub.recv_multipart()
            if len(frames) == 3 and len(frames[1]) == 8:
                for queue, topic in self.queues.items():
                    if topic == frames[0] and not queue.full():
                        queue.put_nowait(Batch(int.from_bytes(frames[1]), frames[2]))
            # A waiting message is returned without a pause, so a flood would starve requests.
            await asyncio.sleep(0)


class EventSockets:
    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._inlets: dict[str, _Inlet] = {}

    def close(self) -> None:
        self._context.destroy()

    @asynccontextmanager
    async def subscribe(self, source: EventSource) -> AsyncIterator[asyncio.Queue[Batch]]:
        address = await _resolve(source.endpoint, source.host)
        if address not in self._inlets:
            self._inlets[address] = _Inlet(self._open(address, may_bind=source.names_host))
        inlet = self._inlets[address]
        queue: asyncio.Queue[Batch] = asyncio.Queue(_QUEUE_BATCHES)
        inlet.queues[queue] = source.topic.encode()
        try:
            yield queue
        finally:
            del inlet.queues[queue]
            if not inlet.queues:
                del self._inlets[address]
                inlet.task.cancel()
                inlet.sub.close()

    async def replay(self, source: EventSource, start: int) -> list[Batch] | None:
        """The batches from `start` that the worker still has, or None if it cannot be asked."""
        if source.replay_endpoint is None:
            return None
        address = await _resolve(source.replay_endpoint, source.host)
        # A socket per replay, so that a late answer cannot be taken for the next one's.
        with self._socket(zmq.DEALER, address) as dealer:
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

    def _socket(self, kind: int, address: str) -> zmq.asyncio.Socket:
        opened = self._context.socket(kind)
        opened.setsockopt(zmq.IPV6, address.startswith("tcp://["))
        return opened

    def _open(self, address: str, may_bind: bool) -> zmq.asyncio.Socket:
        sub = self._socket(zmq.SUB, address)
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
