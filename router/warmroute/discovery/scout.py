"""Follows one source for good. While it cannot be read, its last known workers stay."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing, suppress

from warmroute.discovery import dns, kubernetes
from warmroute.discovery.members import Members
from warmroute.discovery.source import DiscoveryError, Endpoint, Listing, Source

log = logging.getLogger(__name__)

_LISTINGS = {"kubernetes": kubernetes.listings, "dns": dns.listings}
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 4.0
# A list that works can be followed by a watch that is refused.
_PROOF_SECONDS = 1.0


async def look_once(source: Source) -> Listing:
    async with aclosing(_LISTINGS[source.kind](source)) as listings:
        listing = await anext(listings)
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROOF_SECONDS):
                while True:
                    listing = await anext(listings)
        return listing


class Scout:
    def __init__(self, source: Source, on_change: Callable[[], None]) -> None:
        self.source = source
        # None until the source has answered.
        self.found: list[Endpoint] | None = None
        self.problem: str | None = None
        self._on_change = on_change
        self._members = Members()
        self._timer: asyncio.TimerHandle | None = None
        self._recovery: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        loop, pause = asyncio.get_running_loop(), _FIRST_RETRY_SECONDS
        try:
            while True:
                began = loop.time()
                try:
                    await self._follow()
                except DiscoveryError as error:
                    self._report(str(error))
                lasted = loop.time() - began > _LAST_RETRY_SECONDS
                pause = _FIRST_RETRY_SECONDS if lasted else min(2 * pause, _LAST_RETRY_SECONDS)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
        finally:
            self._stop_timer()

    async def _follow(self) -> None:
        async with aclosing(_LISTINGS[self.source.kind](self.source)) as listings:
            async for listing in listings:
                self._report(listing.problem)
                self._members.update(listing, asyncio.get_running_loop().time())
                self._publish()

    def _publish(self) -> None:
        loop = asyncio.get_running_loop()
        self._stop_timer()
        before, self.found = self.found, self._members.current(loop.time())
        if (at := self._members.next_change) is not None:
            self._timer = loop.call_at(at, self._publish)
        if self.found != before:
            self._on_change()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _report(self, problem: str | None) -> None:
        if problem:
            if problem != self.problem:
                log.warning("%s: %s", self.source.text, problem)
            if self._recovery:
                self._recovery.cancel()
            self.problem, self._recovery = problem, None
        elif self.problem and not self._recovery:
            self._recovery = asyncio.get_running_loop().call_later(_PROOF_SECONDS, self._recover)

    def _recover(self) -> None:
        log.info("%s answers again", self.source.text)
        self.problem = self._recovery = None
