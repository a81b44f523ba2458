"""Takes note of finished requests, and works through them when the request path is done."""

import asyncio
import logging
import time
from collections import Counter, deque
from contextlib import suppress
from random import Random
from typing import Self

from redis.asyncio import Redis

from warmroute.fleet.fleet import Fleet
from warmroute.index.urls import REDIS_ERRORS, cancelled
from warmroute.insights.accounting import Tariff
from warmroute.insights.causes import NO_BREAK, Cause
from warmroute.insights.helper import Helper
from warmroute.insights.ledger import Ledger, Note, seen_in
from warmroute.insights.records import About, Turn
from warmroute.insights.repeats import Repeats
from warmroute.insights.seen import Seen, Verdict
from warmroute.insights.store import Limits, Store
from warmroute.insights.tracker import Tracker
from warmroute.prompt.keys import TOKEN_BYTES
from warmroute.proxy.finished import Finished
from warmroute.settings import Settings

log = logging.getLogger(__name__)

MAX_QUEUED = 4096
MAX_QUEUED_BYTES = 64 << 20
# Work is done in batches, since waking and writing cost more than a turn does.
_PAUSE_SECONDS = 0.25
_BATCH_BYTES = 16 << 20
_WRITE_SECONDS = 1.0
_WRITE_TURNS = 200
# The longest that the event loop is kept from requests at a time.
_SLICE_SECONDS = 0.001
_CATCH_UP_SECONDS = 1.0
_EXPIRY_SECONDS = 60.0


class Recorder:
    def __init__(self, settings: Settings, fleet: Fleet, redis: Redis) -> None:
        self.tariff = Tariff(
            settings.input_price,
            settings.cache_write_factor,
            settings.cache_read_factor,
            settings.prefill_watts,
            settings.decode_watts,
        )
        self.store = Store(redis, Limits(settings.insights_hours * 3600))
        self._helper = Helper()
        self.tracker = Tracker(settings.insights_memory_bytes, self._helper, Random())
        # Of this process: what became of turns, and breaks and lost tokens by cause.
        self.counts = Counter(dict.fromkeys(("recorded", "dropped", "unsaved", "failed"), 0))
        self.breaks: Counter[Cause] = Counter()
        self.lost: Counter[Cause] = Counter()
        self.saved_tokens = 0
        self._ledger = Ledger(fleet.workers, self.tariff, settings.policy)
        # An embedded server has no other routers.
        self._repeats = Repeats(redis) if settings.redis else None
        self._queue: deque[Note] = deque()
        self._queued_bytes = 0
        self._unwritten: list[tuple[About, Turn]] = []
        self._written_at = 0.0
        self._wanted = asyncio.Event()
        self._urgent = asyncio.Event()
        self._readers: list[asyncio.Future[None]] = []

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.catch_up()
        self._task.cancel()
        await asyncio.wait([self._task])
        await asyncio.to_thread(self._helper.stop)

    def observe(self, finished: Finished) -> None:
        """On the request path."""
        ticket, call = finished.ticket, finished.call
        # A stream that ends early has still had its prompt computed.
        if finished.status != 200 and ticket.first_token_at is None:
            return
        size = (
            len(call.raw) + len(call.unedited or b"") + ticket.job.prompt.token_count * TOKEN_BYTES
        )
        queue, target = self._queue, ticket.target
        if queue and (len(queue) >= MAX_QUEUED or self._queued_bytes + size > MAX_QUEUED_BYTES):
            self.counts["dropped"] += 1
            return
        started, batch = finished.worker.metrics.started, target.load.requests + 1
        queue.append(Note(finished, started, target.cache.block_size, batch, size))
        self._queued_bytes += size
        self._wanted.set()
        if self._queued_bytes > _BATCH_BYTES or len(queue) >= _WRITE_TURNS:
            self._urgent.set()

    async def catch_up(self) -> None:
        """Waits, though not for long, until the turns finished so far are in the store."""
        if self._wanted.is_set():
            self._readers.append(done := asyncio.get_running_loop().create_future())
            self._urgent.set()
            await asyncio.wait([done], timeout=_CATCH_UP_SECONDS)

    async def _run(self) -> None:
        while not cancelled():
            await _wait(self._wanted, _EXPIRY_SECONDS)
            await _wait(self._urgent, _PAUSE_SECONDS)
            self._urgent.clear()
            readers, self._readers = self._readers, []
            await self._work_through(len(self._queue))
            now = time.monotonic()
            while self.tracker.threads.expire_one(now):
                await asyncio.sleep(0)
            if self._helper.is_idle(now):
                await asyncio.to_thread(self._helper.stop)
            if self._unwritten and (readers or now - self._written_at >= _WRITE_SECONDS):
                await self._write()
            for reader in readers:
                reader.set_result(None)
            if not (self._queue or self._unwritten or self._readers):
                self._wanted.clear()

    async def _work_through(self, count: int) -> None:
        since = time.monotonic()
        for _ in range(count):
            note = self._queue.popleft()
            self._queued_bytes -= note.size
            try:
                seen = seen_in(note)
                verdict = self.tracker.follow_quickly(seen) or await self._follow(seen)
                self._record(note, seen, verdict)
            except Exception as error:  # One odd request must not end the records for all.
                self.counts["failed"] += 1
                if self.counts["failed"] == 1:
                    # Only its kind, since the message may quote the prompt.
                    log.warning("a turn could not be diagnosed: %s", type(error).__name__)
            if len(self._unwritten) >= _WRITE_TURNS:
                await self._write()
            if time.monotonic() - since > _SLICE_SECONDS:
                await asyncio.sleep(0)
                since = time.monotonic()

    async def _follow(self, seen: Seen) -> Verdict:
        verdict = await asyncio.to_thread(self.tracker.follow, seen)
        repeats = None if verdict.finding is NO_BREAK else self._repeats
        if repeats and await repeats.counted_elsewhere(seen, verdict.shared):
            verdict.finding = NO_BREAK
        return verdict

    def _record(self, note: Note, seen: Seen, verdict: Verdict) -> None:
        about, turn = self._ledger.record(note, seen, verdict)
        self._unwritten.append((about, turn))
        self.saved_tokens += turn.stabiliser_saved
        if turn.broke:
            self.breaks[turn.cause] += 1
            self.lost[turn.cause] += turn.tokens_lost

    async def _write(self) -> None:
        records, self._unwritten = self._unwritten, []
        try:
            await self.store.write(records)
            self.counts["recorded"] += len(records)
        except REDIS_ERRORS as error:
            # A write that timed out may have been applied, so it is not tried again.
            if not self.counts["unsaved"]:
                log.warning("insights are not being saved: %s", error)
            self.counts["unsaved"] += len(records)
        self._written_at = time.monotonic()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
