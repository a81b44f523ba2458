"""What changes the fleet while the router runs: discovery and the operator.

Replicas are told what the operator does.
"""

import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from warmroute.discovery.scouts import Scouts
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.roster import Roster
from warmroute.fleet.worker import Worker
from warmroute.replicas.news import Order
from warmroute.settings import Settings, reloaded
from warmroute.tenants import Tenants

log = logging.getLogger(__name__)


class Control:
    def __init__(self, settings: Settings, fleet: Fleet, tenants: Tenants, scouts: Scouts) -> None:
        self.announce: Callable[[Order], None] = lambda order: None
        self.settings = settings
        self.scouts = scouts
        self._fleet = fleet
        self._tenants = tenants
        self._roster = Roster(settings.workers)
        scouts.on_change = self._apply
        self._apply()

    def drain(self, workers: Sequence[Worker], draining: bool) -> None:
        """The workers are ranks of one server."""
        order, ranks = self._last_order(workers[0].client.url), {worker.rank for worker in workers}
        before = set(order.drained_ranks)
        after = before | ranks if draining else before - ranks - {None}
        self._give(replace(order, drained_ranks=list(after)))
        log.info("%s is %s", workers[0].name, "draining" if draining else "back in rotation")

    def add(self, url: str) -> None:
        """A discovered worker is only let back in, and still leaves when its source drops it."""
        order, names = self._last_order(url), self._roster.names()
        if url in self._roster.candidates() and url not in names:
            self._give(replace(order, present=None, drained_ranks=[]))
        else:
            self._give(Order(url, True, [], name=self._name(url, names)))

    def remove(self, url: str) -> None:
        self._give(replace(self._last_order(url), present=False, drained_ranks=[]))

    def obey(self, order: Order) -> None:
        url, orders = order.url, self._roster.orders
        if order.present is False and order != orders.get(url) and url in self.settings.workers:
            log.warning("%s is in `workers`, but stays out until the admin API adds it again", url)
        orders[url] = order
        self._apply()

    def reload(self, new: Settings) -> None:
        """Workers that the admin API added stay, since the file never listed them."""
        roster, old = self._roster, self.settings
        self.settings = reloaded(old, new)
        names, orders = roster.names(), []
        if new.workers != old.workers:
            for url in dict.fromkeys([*new.workers, *old.workers]):
                # A router that starts now would number them by their new places.
                names[url] = self._name(url, names)
                order = roster.order_for(url, "")
                if (url in new.workers) != (url in old.workers):
                    # Each replica reloads its own file, which now has the last word on this worker.
                    order = Order(url, None, [])
                orders.append(replace(order, name=names[url]))
        roster.listed = new.workers
        self._give(*orders)
        self.scouts.follow(new.discover)
        self._tenants.configure(new)

    def _name(self, url: str, names: dict[str, str]) -> str:
        roster = self._roster
        known = names.get(url) or roster.order_for(url, "").name
        return known or next(roster.spare_names(list(names.values())))

    def _last_order(self, url: str) -> Order:
        candidate = self._roster.candidates().get(url)
        return self._roster.order_for(url, candidate.instance if candidate else "")

    def _give(self, *orders: Order) -> None:
        for order in orders:
            self._roster.orders[order.url] = order
            self.announce(order)
        self._apply()

    def _apply(self) -> None:
        self._roster.found = self.scouts.found()
        self._fleet.searching = not self.scouts.answered
        self._fleet.match(self._roster.servers())
