"""Keeps a follower in step with its worker: live batches, and replay for whatever they miss."""

import asyncio
import time
from collections import deque
from contextlib import AsyncExitStack, suppress

from warmroute.index.follower import Batch, Follower
from warmroute.index.sockets import EventSockets, EventSource

# No later batch reveals the loss of the last one, so a quiet worker is asked.
_QUIET_SECONDS = 3.0
# One that has had no request from us since it was last asked is asked after this many times that.
_IDLE_ROUNDS = 5
# A full backlog drops batches, which the next one reveals as a gap to replay.
_MAX_BACKLOG = 10_000


class Subscriber:
    def __init__(self, follower: Follower, sockets: EventSockets, source: EventSource) -> None:
        self.caught_up = asyncio.Event()
        self._follower = follower
        self._sockets = sockets
        self._source = source
        # The live copies of replayed batches are still on their way.
        self._replayed: set[int] = set()
        # Live batches wait here while there is a gap to close.
        self._backlog: deque[Batch] = deque()
        self._in_step = False
        self._behind = asyncio.Event()
        self._quiet_since = 0.0

    async def run(self) -> None:
        self._in_step = False
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._sockets.listen(self._source, self._deliver))
                await self._catch_up()
            finally:
                # An endpoint that cannot be reached must not keep the router from being ready.
                self.caught_up.set()
            asked, rounds, self._quiet_since = None, 0, time.monotonic()
            while True:
                while self._backlog:
                    await self._receive(self._backlog.popleft())
                    await asyncio.sleep(0)
                if (left := self._quiet_since + _QUIET_SECONDS - time.monotonic()) > 0:
                    await self._follow_live(left)
                    continue
                rounds += 1
                if asked != self._activity() or rounds >= _IDLE_ROUNDS:
                    asked, rounds = self._activity(), 0
                    await self._catch_up()
                self._quiet_since = time.monotonic()

    def _activity(self) -> tuple[int, int]:
        return self._follower.next_sequence, self._follower.cache.uses

    async def _follow_live(self, seconds: float) -> None:
        """Until a batch comes out of order, or it is time to look for silence."""
        self._in_step = True
        self._behind.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._behind.wait()
        self._in_step = False

    def _deliver(self, batch: Batch) -> None:
        self._quiet_since = time.monotonic()
        if self._in_step and batch.sequence == self._follower.next_sequence:
            self._replayed.clear()
            self._follower.apply(batch)
        elif len(self._backlog) < _MAX_BACKLOG:
            self._in_step = False
            self._backlog.append(batch)
            self._behind.set()

    async def _receive(self, batch: Batch) -> None:
        follower = self._follower
        if batch.sequence == follower.next_sequence:
            self._replayed.clear()
            follower.apply(batch)
        elif batch.digest not in self._replayed:
            follower.counts["gaps"] += 1
            # A replay covers this batch too, unless it came from an engine that is gone.
            if not await self._catch_up():
                if follower.position:
                    follower.forget()
                follower.apply(batch)

    async def _catch_up(self) -> bool:
        """False if the worker offers no replay."""
        follower = self._follower
        while True:
            start = follower.position.sequence if follower.position else 0
            batches = await self._sockets.replay(self._source, start)
            if batches is None:
                return False
            if not follower.continues(batches[0] if batches else None):
                follower.forget()
                self._replayed.clear()
            elif await self._apply_run(batches):
                return True

    async def _apply_run(self, batches: list[Batch]) -> bool:
        """False at a hole, which vLLM 0.32 can leave in a long replay."""
        follower = self._follower
        if len(self._replayed) > 100_000:
            self._replayed.clear()
        for batch in batches:
            if follower.position and batch.sequence > follower.next_sequence:
                return False
            if batch.sequence >= follower.next_sequence:
                follower.apply(batch)
                self._replayed.add(batch.digest)
                await asyncio.sleep(0)
        return True
