"""What an operator can change while the router runs. Replicas are told of it."""

import logging
from collections.abc import Callable

from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Worker
from warmroute.replicas.news import Drained, Member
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
        self.announce: Callable[[Drained | Member], None] = lambda order: None
        self._settings = settings
        self._fleet = fleet
        self._tenants = tenants

    def drain(self, worker: Worker, draining: bool) -> None:
        worker.draining = draining
        log.info("%s is %s", worker.name, "draining" if draining else "back in rotation")
        self.announce(Drained(worker.id, draining))

    def add(self, url: str) -> None:
        self._fleet.add(url)
        self.announce(Member(url, True))

    def remove(self, url: str) -> None:
        self._fleet.remove(url)
        self.announce(Member(url, False))

    def reload(self, new: Settings) -> None:
        """Workers that the admin API added stay, since the file never listed them."""
        old = self._settings
        if self._tenants.by_name and not (new.api_keys or new.tenants):
            log.error(
                "not reloaded: with no keys left, anyone could send requests; restart for that"
            )
            return
        for url in new.workers:
            if url not in old.workers:
                self.add(url)
        for url in set(old.workers) - set(new.workers):
            self.remove(url)
        self._tenants.configure(new)
        self._settings = old.model_copy(update={name: getattr(new, name) for name in _RELOADED})
        log.info("reloaded the workers and tenants")
        if waiting := [name for name, value in new if value != getattr(self._settings, name)]:
            log.warning("these change only at a restart: %s", ", ".join(waiting))
