"""The ZMQ sockets that carry KV events: one for live batches and one for replay."""

import asyncio
import secrets
import socket
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import zmq
import zmq.asyncio

from warmroute_bench.engine import Event
from warmroute_bench.worker.config import Faults, WorkerConfig
from warmroute_bench.worker.events import EventEncoder

# vLLM's default. vllm-router silently drops events with any other.
TOPIC = b""
HIGH_WATER_MARK = 100_000
_END_OF_REPLAY = b"\xff" * 8


@dataclass(frozen=True, slots=True)
class Endpoints:
    live: str
    replay: str | None

    @classmethod
    def choose(cls, config: WorkerConfig, tcp: bool = False) -> "Endpoints":
        if tcp or config.events == "connect":
            live, replay = (f"tcp://127.0.0.1:{port}" for port in free_ports(2))
        elif config.event_ports:
            host = f"[{config.host}]" if ":" in config.host else config.host
            live, replay = (f"tcp://{host}:{port}" for port in config.event_ports)
        else:
            stem = f"ipc://{tempfile.gettempdir()}/kv-{secrets.token_hex(8)}"
            live, replay = f"{stem}.live", f"{stem}.replay"
        return cls(live, replay if config.replay_batches else None)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Publisher:
    """Lives as long as one run of the worker, so a restart begins again at sequence 0."""

    def __init__(self, endpoints: Endpoints, config: WorkerConfig, faults: Faults) -> None:
        self._endpoints = endpoints
        self._faults = faults
        self._encoder = EventEncoder(config)
        self._sequence = 0
        self._history: deque[tuple[bytes, bytes]] = deque(maxlen=config.replay_batches)
        self._outbox: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.IPV6, ":" in config.host)
        self._live = self._context.socket(zmq.PUB)
        self._live.sndhwm = HIGH_WATER_MARK
        if config.events == "connect":
            self._live.connect(endpoints.live)
        else:
            self._live.bind(endpoints.live)
        self._tasks = [asyncio.create_task(self._send_live())]
        if endpoints.replay:
            self._replay = self._context.socket(zmq.ROUTER)
            self._replay.sndhwm = 0
            self._replay.bind(endpoints.replay)
            self._tasks.append(asyncio.create_task(self._serve_replay()))

    def publish(self, events: Sequence[Event]) -> None:
        due = asyncio.get_running_loop().time() + self._faults.event_delay
        self._outbox.put_nowait((due, self._encoder.batch(events)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._context.destroy(linger=0)
        for endpoint in (self._endpoints.live, self._endpoints.replay):
            if endpoint and endpoint.startswith("ipc://"):
                Path(endpoint.removeprefix("ipc://")).unlink(missing_ok=True)

    async def _send_live(self) -> None:
        while True:
            due, payload = await self._outbox.get()
            if (wait := due - asyncio.get_running_loop().time()) > 0:
                await asyncio.sleep(wait)
            sequence = self._sequence.to_bytes(8)
            self._sequence += 1
            self._history.append((sequence, payload))
            if self._faults.drop_events:
                self._faults.drop_events -= 1
            else:
                await self._live.send_multipart([TOPIC, sequence, payload])

    async def _serve_replay(self) -> None:
        while True:
            frames = await self._replay.recv_multipart()
            if len(frames) != 3:
                continue
            client, first = frames[0], int.from_bytes(frames[2])
            for sequence, payload in list(self._history):
                if int.from_bytes(sequence) >= first:
                    await self._replay.send_multipart([client, b"", TOPIC, sequence, payload])
            await self._replay.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])
