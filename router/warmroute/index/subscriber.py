"""Keeps a follower in step with its worker: live batches, and replay for whatever they miss."""

import asyncio
from contextlib import AsyncExitStack

from warmroute.index.follower import Batch, Follower
from warmroute.index.sockets import EventSockets, EventSource

# No later batch reveals the loss of the last one, so a quiet worker is asked.
_QUIET_SECONDS = 3.0


class Subscriber:
    def __init__(self, follower: Follower, sockets: EventSockets, source: EventSource) -> None:
        self.caught_up = asyncio.Event()
        self._follower = follower
        self._sockets = sockets
        self._source = source
        # The live copies of replayed batches are still on their way.
        self._replayed: set[int] = set()

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            try:
                queue = await stack.enter_async_context(self._sockets.subscribe(self._source))
                await self._catch_up()
            finally:
                # An endpoint that cannot be reached must not keep the router from being ready.
                self.caught_up.set()
            while True:
                try:
                    async with asyncio.timeout(_QUIET_SECONDS):
                        batch = await queue.get()
                except TimeoutError:
                    await self._catch_up()
                else:
                    await self._receive(batch)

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
