"""Steps the engine in real time and wakes the handlers whose requests moved."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmroute_bench.engine import Engine, Event, Request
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
        now, deadline = self._clock(0.0), 0.0  # On the engine's clock, and on the real one.
        while True:
            while self._faults.freeze:
                await asyncio.sleep(FAULT_POLL_SECONDS)
            step = self._engine.start_step(now, now + TICK_SECONDS * self._speed)
            if step is None:
                self._publish(self._engine.take_events())
                now = await self._idle(now)
                deadline = loop.time()
                continue
            deadline = max(deadline, loop.time() - CATCH_UP_SECONDS)
            deadline += (step.end - now) / self._speed
            now = step.end
            await asyncio.sleep(deadline - loop.time())
            self._engine.end_step(step)
            self._publish(step.events)
            for request in step.sampled:
                if progress := self._progress.get(request):
                    progress.set()

    async def _idle(self, now: float) -> float:
        """Wait for a request or the end of a transfer, and return the engine's time then."""
        due = self._engine.next_transfer
        if due < math.inf and self._speed == math.inf:
            return due
        self._arrival.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(
                (due - self._clock(now)) / self._speed if due < math.inf else None
            ):
                await self._arrival.wait()
        return self._clock(now)

    def _clock(self, now: float) -> float:
        """Workers of one speed keep one time, which the links of their pool rely on."""
        if self._speed == math.inf:
            return now
        return max(now, asyncio.get_running_loop().time() * self._speed)

    def _publish(self, events: list[Event]) -> None:
        if events and self._publisher:
            self._publisher.publish(events)
