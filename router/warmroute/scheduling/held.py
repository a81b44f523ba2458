"""The requests of one model that wait in the router, and the order in which they are tried."""

from bisect import insort
from collections.abc import Iterator

from warmroute.scheduling.request import Request

# A request that would occupy a worker for one second longer waits up to this much longer.
_PATIENCE = 2.0


class HeldQueue:
    def __init__(self) -> None:
        self._by_arrival: list[Request] = []
        self._by_rank: list[Request] = []

    def __len__(self) -> int:
        return len(self._by_rank)

    def add(self, request: Request, seconds: float) -> None:
        """`seconds` is how long its prefill or load would take. Short ones go first, for a time."""
        rank = request.arrived + _PATIENCE * seconds
        request.rank = rank
        insort(self._by_arrival, request, key=lambda held: held.arrived)
        insort(self._by_rank, request, key=lambda held: held.rank)

    def remove(self, request: Request) -> None:
        self._by_arrival.remove(request)
        self._by_rank.remove(request)

    def in_turn(self, overdue: float) -> Iterator[Request]:
        """Those that arrived by `overdue`, then the rest by rank. They may be removed meanwhile."""
        yield from [request for request in self._by_arrival if request.arrived <= overdue]
        yield from self._by_rank.copy()
