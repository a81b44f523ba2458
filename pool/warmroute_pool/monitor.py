"""Watches the store, and is the circuit breaker: while it is down nobody else calls it."""

import hashlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis import OutOfMemoryError, ResponseError

from warmroute_pool.counters import Counters
from warmroute_pool.nodes import FAILURES, Node, Nodes
from warmroute_pool.retention import Ledger

log = logging.getLogger(f"vllm.{__name__}")

PROBE_SECONDS = 1.0
_MAX_REST_SECONDS = 16.0
_MIN_SAMPLES = 32


def gauge_id(*parts: object) -> int:
    """A digest that a Prometheus gauge holds exactly, and that is never zero."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6]) or 1


def advice(policy: str, maxmemory: int, samples: int | None) -> list[str]:
    """What is wrong with a server's eviction settings."""
    problems = []
    if not maxmemory:
        problems.append("has no memory limit and will grow until it is killed: set maxmemory")
    if policy == "noeviction":
        problems.append("will refuse new blocks once full: set maxmemory-policy volatile-ttl")
    elif policy != "volatile-ttl":
        problems.append(
            f"evicts by {policy}, which ignores retention and can drop a prefix's head before "
            "its tail: set maxmemory-policy volatile-ttl"
        )
    elif samples is not None and samples < _MIN_SAMPLES:
        problems.append(
            f"compares only {samples} keys to evict one, so it will evict some retained blocks: "
            "set maxmemory-samples 64"
        )
    return problems


class Monitor:
    """A Cluster is up only while every primary answers, since each prefix spans them all."""

    def __init__(self, nodes: Nodes, ledger: Ledger, counters: Counters) -> None:
        self.up = False
        self.epoch = 0
        self.capacity_bytes = 0
        self.retained_bytes = 0
        self._nodes = nodes
        self._ledger = ledger
        self._counters = counters
        self._clock_offset = 0.0
        self._rest = 0.0
        self._rest_until = 0.0
        self._reported_down = False
        self._advised: set[str] = set()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, after_probe: Callable[[], None]) -> None:
        def watch() -> None:
            while not self._stop.wait(PROBE_SECONDS):
                self.probe()
                after_probe()

        self.probe()
        self._thread = threading.Thread(target=watch, name="pool-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        if self._thread:
            self._thread.join()

    def now(self) -> int:
        """The store's time in Unix milliseconds, so that workers' clocks need not agree."""
        return int((time.monotonic() + self._clock_offset) * 1000)

    def failed(self, error: Exception) -> None:
        # A store that answers probes but fails transfers rests longer each time.
        if self.up:
            self._rest_until = time.monotonic() + self._rest
            self._rest = min(max(2 * self._rest, PROBE_SECONDS), _MAX_REST_SECONDS)
        self._go_down(error)

    def transferred(self) -> None:
        self._rest = 0.0

    def probe(self) -> None:
        if time.monotonic() < self._rest_until:
            return
        try:
            self._survey()
        except Exception as error:  # Whatever answers at that address, the probes must go on.
            self._go_down(error)
            return
        if not self.up and time.monotonic() >= self._rest_until:
            log.info("The KV pool at %s is up", self._nodes.address)
            self.up, self._reported_down = True, False

    def _go_down(self, error: Exception) -> None:
        self.up = False
        self._counters.add("errors")
        if not self._reported_down:
            self._reported_down = True
            log.warning(
                "The KV pool at %s is down, so prompts are recomputed until it returns: %s",
                self._nodes.address,
                error,
                exc_info=None if isinstance(error, FAILURES) else error,
            )

    def _survey(self) -> None:
        lives: list[tuple[str, object]] = []
        limits = []
        for node, tag in self._nodes.discover().items():
            client: Any = node.client
            info = client.info()
            if not lives:
                self._clock_offset = info["server_time_usec"] / 1e6 - time.monotonic()
            lives.append((str(info["run_id"]), self._witness(node, tag)))
            limits.append(info["maxmemory"] or info.get("total_system_memory", 0))
            self._advise(node, info)
        self.retained_bytes = self._ledger.renew(self.now(), 0).retained_bytes
        self.capacity_bytes = min(limits) * len(limits)  # Blocks spread evenly over the nodes.
        self.epoch = gauge_id(sorted(lives))

    def _witness(self, node: Node, tag: int) -> object:
        """A random value without expiry, which only a flush removes."""
        key = b"warmroute:epoch:{%d}" % tag
        if (value := node.client.get(key)) is None:
            with suppress(OutOfMemoryError):
                node.client.set(key, secrets.token_hex(8), nx=True)
            value = node.client.get(key)
        return value

    def _advise(self, node: Node, info: dict[str, Any]) -> None:
        client: Any = node.client
        policy, maxmemory = info["maxmemory_policy"], info["maxmemory"]
        if (seen := f"{node.address} {policy} {bool(maxmemory)}") in self._advised:
            return
        samples = None
        with suppress(ResponseError, KeyError):  # Hosted stores often forbid CONFIG.
            samples = int(client.config_get("maxmemory-samples")["maxmemory-samples"])
        self._advised.add(seen)
        for problem in advice(policy, maxmemory, samples):
            log.warning("The KV pool's store at %s %s", node.address, problem)
