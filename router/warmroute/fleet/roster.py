"""Which servers are in the fleet, and under what names. No I/O.

Three things have a say: the `workers` setting, discovery, and the operator's orders, which win.
The outcome depends on nothing else, so replicas agree on it whenever each was started.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from warmroute.discovery.source import Endpoint, short_hash
from warmroute.replicas.news import Order

_PREFIX = "worker-"


class Server(NamedTuple):
    url: str
    name: str
    # Tells a pod from an earlier one at its address.
    instance: str = ""
    ready: bool = True
    # None stands for all.
    drained_ranks: frozenset[int | None] = frozenset()

    def closes(self, rank: int | None) -> bool:
        return not (self.ready and self.drained_ranks.isdisjoint((None, rank)))


class Roster:
    def __init__(self, listed: Sequence[str]) -> None:
        self.listed = listed
        self.found: Sequence[Endpoint] = ()
        # The last for each URL.
        self.orders: dict[str, Order] = {}

    def servers(self) -> list[Server]:
        servers, names = [], set()
        for url, name, instance, ready, _ in self.candidates().values():
            order = self.order_for(url, instance)
            if order.present is not False:
                # Pods of two namespaces can share a name, as can two servers in one pod.
                name = f"{name}-{short_hash(url)}" if name in names else name
                names.add(name)
                servers.append(Server(url, name, instance, ready, frozenset(order.drained_ranks)))
        return servers

    def candidates(self) -> dict[str, Endpoint]:
        """By URL, with those that the operator has removed."""
        names = self.names()
        candidates = {url: Endpoint(url, name) for url, name in names.items()}
        for endpoint in self.found:
            candidates.setdefault(endpoint.url, endpoint)
        return candidates

    def order_for(self, url: str, instance: str) -> Order:
        """An order ends with the pod that it was about."""
        order = self.orders.get(url)
        return order if order and order.instance == instance else Order(url, None, [], instance)

    def names(self) -> dict[str, str]:
        """Of the servers given by URL: the name that an order fixed, or else by place."""
        added = sorted(url for url, order in self.orders.items() if order.present)
        fixed = {url: self.order_for(url, "").name for url in [*self.listed, *added]}
        taken = set(fixed.values())
        spare = self.spare_names([f"{_PREFIX}{len(fixed) - 1}"])
        return {
            url: name or (own if (own := f"{_PREFIX}{place}") not in taken else next(spare))
            for place, (url, name) in enumerate(fixed.items())
        }

    def spare_names(self, used: Sequence[str]) -> Iterator[str]:
        """Numbers are not given out again, so that a name in old metrics means one machine."""
        names = [*used, *(order.name or "" for order in self.orders.values())]
        numbers = [int(end) for name in names if (end := name.removeprefix(_PREFIX)).isdecimal()]
        return (f"{_PREFIX}{number}" for number in count(max(numbers, default=-1) + 1))
