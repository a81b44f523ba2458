"""One vLLM server: its state, and the requests that it is answering."""

import logging
import math
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol

from xxhash import xxh3_64_hexdigest

from warmroute.fleet.client import WorkerClient
from warmroute.fleet.facts import Metrics, Models
from warmroute.index.follower import Follower
from warmroute.prompt.reader import PromptReader
from warmroute.scheduling.target import Target

log = logging.getLogger(__name__)

_FAILURES_TO_SUSPECT = 3
_DOUBLING_SECONDS = 3.0
_DOUBLINGS = 10


class Health(StrEnum):
    UP = "up"
    # Its probes time out or its requests fail, as also under overload: used if no other is up.
    SUSPECT = "suspect"
    DOWN = "down"


class Exchange(Protocol):
    """A request that a worker is answering."""

    def abort(self, reason: Exception) -> None: ...


class Worker:
    def __init__(self, name: str, client: WorkerClient, target: Target, instance: str = "") -> None:
        self.name = name
        self.client = client
        self.rank = client.rank
        # The same on every replica. `instance` tells a pod from an earlier one at its address.
        self.id = xxh3_64_hexdigest(f"{client.url} {client.rank}{instance}".encode())
        self.target = target
        self.health = Health.DOWN
        self.problem: str | None = "not reached yet"
        # The next three are set when the worker is first reached.
        self.models: Models | None = None
        self.reader: PromptReader | None = None
        self.follower: Follower | None = None
        self.metrics = Metrics()
        # Out of rotation: drained, leaving, or not ready. Its requests run to their end.
        self.draining = False
        # Counts chunks and answers, as evidence that the engine is running.
        self.progress = 0
        # Attempts that have failed since the last answer.
        self.failures = 0
        self.renders_after = 0.0
        self._was_up = False
        self.recovered_at: float | None = None
        self.exchanges: set[Exchange] = set()

    @property
    def in_flight(self) -> int:
        return len(self.exchanges)

    @property
    def busy(self) -> bool:
        """With requests from this router or from another replica."""
        return bool(self.exchanges or self.target.load.requests)

    @property
    def failing(self) -> bool:
        return self.failures >= _FAILURES_TO_SUSPECT

    @property
    def easing_in(self) -> bool:
        """Whether it is just back, and has all the requests that it may have so soon.

        Empty as it is, it would otherwise get every cold request at once.
        """
        if self.recovered_at is None:
            return False
        doublings = (time.monotonic() - self.recovered_at) / _DOUBLING_SECONDS
        if doublings > _DOUBLINGS:
            self.recovered_at = None
            return False
        return self.in_flight >= math.pow(2, 1 + doublings)

    def note_failure(self) -> None:
        self.failures += 1
        if self.failing and self.health is Health.UP:
            self.set_health(Health.SUSPECT, f"its last {self.failures} requests failed")

    def set_health(self, health: Health, problem: str | None = None) -> None:
        if problem is None and self.problem is not None:
            log.info("%s (%s) is up", self.name, self.client.url)
        elif problem is not None and (health != self.health or self.problem == "not reached yet"):
            log.warning("%s (%s) is %s: %s", self.name, self.client.url, health, problem)
        if health is Health.UP and self.health is Health.DOWN and self._was_up:
            self.recovered_at = time.monotonic()
        self._was_up |= health is Health.UP
        self.health, self.problem = health, problem

    def abort_exchanges(self, reason: Exception | None = None) -> None:
        """With no reason, because it has stalled."""
        for exchange in self.exchanges:
            exchange.abort(reason or TimeoutError())


def usable(workers: Sequence[Worker]) -> list[Worker]:
    # Looking up an enum's member is slow, and every request comes through here.
    healthy = Health.UP
    up = [worker for worker in workers if worker.health is healthy and not worker.draining]
    return (
        [worker for worker in up if worker.recovered_at is None or not worker.easing_in]
        or up
        or [worker for worker in workers if worker.health is Health.SUSPECT and not worker.draining]
    )
