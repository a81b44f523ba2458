"""All the sources of the `discover` setting."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from warmroute.api import Body
from warmroute.discovery.access import load_access
from warmroute.discovery.scout import Scout
from warmroute.discovery.source import DiscoveryError, Endpoint, parse_source
from warmroute.settings import SettingsError
from warmroute.tasks import keep_running, stop
from warmroute.telemetry.series import Numbers
from warmroute.tls import WorkerTrust

_FIRST_LOOK_SECONDS = 4.0
_POLL_SECONDS = 0.01


class Scouts:
    def __init__(self, sources: Sequence[str], trust: WorkerTrust) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._wanted = sources
        self._trust = trust
        self._running: dict[str, tuple[Scout, asyncio.Task[None]]] = {}

    async def __aenter__(self) -> Self:
        for source in map(parse_source, self._wanted):
            if source.kind == "kubernetes":
                # An outage passes, but a lack of credentials does not.
                try:
                    await asyncio.to_thread(load_access, os.environ)
                except DiscoveryError as error:
                    raise SettingsError(f"{source.text}: {error}") from None
                break
        self.follow(self._wanted)
        return self

    async def __aexit__(self, *_: object) -> None:
        await stop(task for _, task in self._running.values())

    @property
    def answered(self) -> bool:
        return all(self._running[text][0].found is not None for text in self._wanted)

    async def first_look(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK_SECONDS):
                while any(s.found is None and not s.problem for s, _ in self._running.values()):
                    await asyncio.sleep(_POLL_SECONDS)

    def follow(self, sources: Sequence[str]) -> None:
        self._wanted = sources
        for text in sources:
            if text not in self._running:
                scout = Scout(parse_source(text), self._changed)
                self._running[text] = scout, keep_running(scout.run, f"following {text}")
        self._changed()

    def found(self) -> list[Endpoint]:
        texts = dict.fromkeys([*self._wanted, *self._running])
        return [endpoint for text in texts for endpoint in self._running[text][0].found or ()]

    def describe(self) -> list[Body]:
        return [
            {"source": text, "workers": len(scout.found or ()), "problem": scout.problem}
            for text, (scout, _) in self._running.items()
        ]

    def read(self) -> list[Numbers]:
        scouts = [(scout, {"source": text}) for text, (scout, _) in self._running.items()]
        up = [(float(s.found is not None and not s.problem), labels) for s, labels in scouts]
        found = [(float(len(scout.found or ())), labels) for scout, labels in scouts]
        return [
            Numbers("warmroute_discovery_up", "Whether the source can be read", up, gauge=True),
            Numbers("warmroute_discovery_workers", "Workers that it gives", found, gauge=True),
        ]

    def _changed(self) -> None:
        # A source that a reload dropped serves until those that replace it have answered.
        answered = self.answered
        for text, (scout, task) in list(self._running.items()):
            if text not in self._wanted and (answered or not scout.found):
                task.cancel()
                del self._running[text]
        self._trust.expect((scout.source, scout.found or ()) for scout, _ in self._running.values())
        self.on_change()
