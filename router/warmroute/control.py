"""What an operator can change while the router runs. Replicas are told of it."""

import logging
from collections.abc import Callable, Sequence

from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Worker
from warmroute.replicas.news import Order
from warmroute.settings import Settings
from warmroute.tenants import Tenants

log = logging.getLogger(__name__)

_RELOADED = {
    "workers",
    "api_keys",
    "tenants",
    "requests_per_minute",
    "max_concurrent",
    "salt_secret",
}


class Control:
    def __init__(self, settings: Settings, fleet: Fleet, tenants: Tenants) -> None:
        self.announce: Callable[[Order], None] = lambda order: None
        self._settings = settings
        self._fleet = fleet
        self._tenants = tenants
        # What the admin API has added or removed.
        self._present: dict[str, bool | None] = {}

    def drain(self, workers: Sequence[Worker], draining: bool) -> None:
        """The workers are ranks of one server."""
        url, ranks = workers[0].client.url, {worker.rank for worker in workers}
        before = self._fleet.drained_ranks(url)
        after = before | ranks if draining else before - ranks - {None}
        self._give(Order(url, self._present.get(url), list(after)))
        log.info("%s is %s", workers[0].name, "draining" if draining else "back in rotation")

    def add(self, url: str) -> None:
        self._give(Order(url, True, []))

    def remove(self, url: str) -> None:
        self._give(Order(url, False, []))

    def obey(self, order: Order) -> None:
        url, fleet = order.url, self._fleet
        if order.present is False and url in fleet.urls() and url in self._settings.workers:
            log.warning("%s is in `workers`, but stays out until the admin API adds it again", url)
        if order.present is not None:
            (fleet.add if order.present else fleet.remove)(url)
        self._present[url] = order.present
        fleet.drain(url, set(order.drained_ranks))

    def _give(self, order: Order) -> None:
        self.obey(order)
        self.announce(order)

    def reload(self, new: Settings) -> None:
        """Workers that the admin API added stay, since the file never listed them."""
        old = self._settings
        if self._tenants.by_name and not (new.api_keys or new.tenants):
            log.error(
                "not reloaded: with no keys left, anyone could send requests; restart for that"
            )
            return
        for url in dict.fromkeys([*new.workers, *old.workers]):
            if (url in new.workers) != (url in old.workers):
                (self._fleet.add if url in new.workers else self._fleet.remove)(url)
                # Each replica reloads its own file, which now has the last word on this worker.
                self._give(Order(url, None, []))
        self._tenants.configure(new)
        self._settings = old.model_copy(update={name: getattr(new, name) for name in _RELOADED})
        log.info("reloaded the workers and tenants")
        if waiting := [name for name, value in new if value != getattr(self._settings, name)]:
            log.warning("these change only at a restart: %s", ", ".join(waiting))
