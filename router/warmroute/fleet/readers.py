"""One prompt reader for each way of tokenizing that the fleet has."""

import asyncio
import time
from collections.abc import Sequence

from warmroute.api import Api, Body
from warmroute.fleet.client import WorkerError
from warmroute.fleet.facts import Models
from warmroute.fleet.worker import Health, Worker
from warmroute.prompt.reader import PromptReader

_RENDER_SECONDS = 2.0
_RENDER_BYTES_PER_SECOND = 1_000_000
# How long a worker that is frozen, or has no render endpoints, is left alone.
_RENDER_PAUSE_SECONDS = 30.0


class Readers:
    def __init__(self, workers: Sequence[Worker], tokenizer: str | None) -> None:
        self._workers = workers
        self._tokenizer = tokenizer
        self._readers: dict[tuple[str, str | None], PromptReader] = {}
        self._loads: dict[PromptReader, asyncio.Task[None]] = {}

    def all(self) -> dict[str, PromptReader]:
        """By model; where workers tokenize one model in several ways, the later get a number."""
        named: dict[str, PromptReader] = {}
        for reader in self._readers.values():
            named[f"{reader.name}#{len(named)}" if reader.name in named else reader.name] = reader
        return named

    def get(self, models: Models, fingerprint: Body | None) -> PromptReader:
        key = models.root, str(fingerprint.get("render_fingerprint")) if fingerprint else None
        if key not in self._readers:

            async def render(api: Api, body: bytes) -> bytes | None:
                return await self._render(self._readers[key], api, body)

            reader = PromptReader(
                models.default, self._tokenizer or models.root, fingerprint, render
            )
            self._readers[key] = reader
            self._loads[reader] = asyncio.create_task(reader.load())
        return self._readers[key]

    async def loaded(self, reader: PromptReader, timeout: float) -> None:
        await asyncio.wait([self._loads[reader]], timeout=timeout)

    async def close(self) -> None:
        for reader, load in self._loads.items():
            load.cancel()
            await reader.close()

    async def _render(self, reader: PromptReader, api: Api, body: bytes) -> bytes | None:
        """Asks one worker only, so that the cost does not grow with the fleet."""
        now = time.monotonic()
        able = [
            worker
            for worker in self._workers
            if worker.reader is reader and worker.health is Health.UP and worker.renders_after < now
        ]
        if not able:
            return None
        worker = min(able, key=lambda worker: worker.in_flight)
        timeout = _RENDER_SECONDS + len(body) / _RENDER_BYTES_PER_SECOND
        try:
            reply = await worker.client.call(f"{api.path}/render", body, timeout)
        except WorkerError:
            reply = None
        if reply is None or reply.status in (401, 403):
            worker.renders_after = time.monotonic() + _RENDER_PAUSE_SECONDS
        return reply.body if reply and reply.status == 200 else None
