"""Steps the engine in real time and wakes the handlers whose requests moved."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from warmroute_bench.engine import Engine, Request
from warmroute_bench.worker.config import FAULT_POLL_SECONDS, Faults
from warmroute_bench.worker.publisher import Publisher

# Decode steps are merged up to this much real time, so that a fast worker costs little CPU.
TICK_SECONDS = 0.01
# Late wake-ups are made good up to this much, so that timer overshoot does not add up.
CATCH_UP_SECONDS = 0.005


class Runner:
    def __init__(
        self, engine: Engine, speed: float, faults: Faults, publisher: Publisher | None
    ) -> None:
        self._engine = engine
        self._speed = speed
        self._faults = faults
        self._publisher = publisher
        self._progress: dict[Request, asyncio.Event] = {}
        self._arrival = asyncio.Event()

    @contextmanager
    def submit(self, request: Request) -> Iterator[asyncio.Event]:
        """Gives an event that is set when the request gains tokens. Leaving early aborts it."""
        self._engine.add(request)
        self._progress[request] = asyncio.Event()
        self._arrival.set()
        try:
            yield self._progress[request]
        finally:
            del self._progress[request]
            if not request.finished:
                self._engine.abort(request)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        now = deadline = 0.0  # On the engine's clock, which stops when idle, and on the real one.
        while True:
            while self._faults.freeze:
                await asyncio.sleep(FAULT_POLL_SECONDS)
            step = self._engine.start_step(now, now + TICK_SECONDS * self._speed)
            if step is None:
                self._arrival.clear()
                await self._arrival.wait()
                deadline = loop.time()
                continue
            deadline = max(deadline, loop.time() - CATCH_UP_SECONDS)
            deadline += (step.end - now) / self._speed
            now = step.end
            await asyncio.sleep(deadline - loop.time())
            self._engine.end_step(step)
            if step.events and self._publisher:
                self._publisher.publish(step.events)
            for request in step.sampled:
                if progress := self._progress.get(request):
                    progress.set()
