"""The requests of one model that wait in the router, and the order in which they are tried."""

from bisect import insort
from collections import Counter
from collections.abc import Iterator

from warmroute.scheduling.request import Request

# A request that would occupy a worker for one second longer waits up to this much longer.
_PATIENCE = 2.0
# A class goes before the next unless that has waited this much longer.
_CLASS_SECONDS = 30.0
# Each request that a tenant already has waiting puts its next one this much further back.
_TURN_SECONDS = 1.0


class HeldQueue:
    def __init__(self) -> None:
        self.tenants: Counter[str] = Counter()
        self._by_arrival: list[Request] = []
        self._by_rank: list[Request] = []

    def __len__(self) -> int:
        return len(self._by_rank)

    def add(self, request: Request, seconds: float) -> None:
        """`seconds` is how long its prefill or load would take. Short ones go first, for a time."""
        job = request.job
        request.rank = request.arrived + _PATIENCE * seconds + _CLASS_SECONDS * job.priority
        if job.tenant:
            request.rank += _TURN_SECONDS * self.tenants[job.tenant]
        self.tenants[job.tenant] += 1
        insort(self._by_arrival, request, key=lambda held: held.arrived)
        insort(self._by_rank, request, key=lambda held: held.rank)

    def remove(self, request: Request) -> None:
        self._by_arrival.remove(request)
        self._by_rank.remove(request)
        self.tenants.subtract([request.job.tenant])
        if not self.tenants[request.job.tenant]:
            del self.tenants[request.job.tenant]

    def in_turn(self, overdue: float) -> Iterator[Request]:
        """Those that arrived by `overdue`, then the rest by rank. They may be removed meanwhile."""
        yield from [request for request in self._by_arrival if request.arrived <= overdue]
        yield from self._by_rank.copy()
