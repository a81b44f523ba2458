"""Which of one source's endpoints are workers, over time. No I/O: the clock is passed in."""

from collections import defaultdict

from warmroute.discovery.source import Endpoint, Listing

# Time for a busy controller to make a deleted slice again. Not for ever, since the address of a
# pod whose Service is gone passes to some other pod in the end.
_ORPHAN_SECONDS = 300.0


class Members:
    def __init__(self) -> None:
        self._listed: list[Endpoint] = []
        # Until when each is given the benefit of the doubt.
        self._missing: dict[Endpoint, float] = {}
        # Those of them whose time no later listing cuts short: slices come back one by one.
        self._orphans: set[Endpoint] = set()
        # A pod joins when it is first ready, and keeps its index through later lapses.
        self._joined: set[tuple[str, str]] = set()

    @property
    def next_change(self) -> float | None:
        """When `current` will differ even without a new listing."""
        return min(self._missing.values(), default=None)

    def update(self, listing: Listing, now: float) -> None:
        until = now + listing.grace_seconds
        orphans = set(listing.orphans).intersection(self._listed)
        missing = {
            e: at if e in self._orphans else min(at, until) for e, at in self._missing.items()
        }
        missing |= {e: now + _ORPHAN_SECONDS if e in orphans else until for e in self._listed}
        self._listed = list(listing.endpoints)
        urls = {endpoint.url for endpoint in self._listed}
        instances = {endpoint.name: endpoint.instance for endpoint in self._listed}
        # There is no doubt once its address is listed again, or another pod has its name.
        self._missing = {
            e: at
            for e, at in missing.items()
            if e.url not in urls and instances.get(e.name, e.instance) == e.instance
        }
        self._orphans = (self._orphans | orphans).intersection(self._missing)

    def current(self, now: float) -> list[Endpoint]:
        """One for each pod and address."""
        self._missing = {endpoint: at for endpoint, at in self._missing.items() if at > now}
        pods: defaultdict[tuple[str, str], list[Endpoint]] = defaultdict(list)
        for endpoint in [*self._listed, *self._missing]:
            pods[endpoint.name, endpoint.instance].append(endpoint)
        staying = {
            pod: self._one_of(endpoints)
            for pod, endpoints in pods.items()
            if not any(endpoint.terminating for endpoint in endpoints)
        }
        self._joined = {pod for pod, e in staying.items() if e.ready or pod in self._joined}
        # Of two pods that claim an address, the one that is ready has it.
        ranked = sorted((staying[pod] for pod in self._joined), key=lambda e: (e.ready, e))
        return sorted({endpoint.url: endpoint for endpoint in ranked}.values())

    def _one_of(self, endpoints: list[Endpoint]) -> Endpoint:
        """A dual-stack pod is listed twice, as is one that is between slices."""
        listed = [endpoint for endpoint in endpoints if endpoint not in self._missing]
        # vLLM's event sockets listen on IPv4 alone when bound to `*`.
        chosen = min(endpoints, key=lambda e: ("[" in e.url, e in self._missing, e.url))
        return chosen._replace(ready=any(endpoint.ready for endpoint in listed or endpoints))
