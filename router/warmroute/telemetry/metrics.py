"""OpenTelemetry instruments that read plain counters at scrape time, off the request path."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

from warmroute.admin.state import describe_worker
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Health
from warmroute.insights.recorder import Recorder
from warmroute.proxy.tally import Tally

Samples = Iterable[tuple[float, dict[str, str]]]

# Fields of `describe_worker`, exported per worker under the same names.
_GAUGES = {
    "in_flight": "Requests that the worker is answering",
    "resting_conversations": "Conversations between turns whose last turn ran on the worker",
    "prefill_wait_seconds": "Estimated wait before a new prompt's prefill would begin",
    "prefill_tokens_per_second": "Learned prefill speed on a cold 4,096-token prompt",
    "confirmed_blocks": "Cached blocks that the worker's events announced",
    "assumed_blocks": "Blocks sent to the worker that no event has confirmed",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens that the worker reported",
    "cached_tokens": "Prompt tokens that the worker read from its cache",
    "predicted_cached_tokens": "Prompt tokens that the router expected to be cached",
    "loaded_tokens": "Cached tokens that came from host memory or the pool",
    "declined_loads": "Requests told to recompute because the pool would have been slower",
    "predictions": "Requests for which the worker reported its cached tokens",
    "mispredictions": "Those of them for which the router had predicted another number",
}


class Metrics:
    def __init__(self, fleet: Fleet, tally: Tally, recorder: Recorder | None) -> None:
        self._fleet = fleet
        self._tally = tally
        self._registry = CollectorRegistry()
        self._provider = MeterProvider(
            [PrometheusMetricReader(registry=self._registry, scope_info_enabled=False)],
            Resource.create({"service.name": "warmroute"}),
            shutdown_on_exit=False,
        )
        self._meter = self._provider.get_meter("warmroute")
        for name, text in (_GAUGES | _COUNTERS).items():
            self._add(f"worker_{name}", text, self._field(name), gauge=name in _GAUGES)
        self._add("worker_up", "Whether the worker passes its checks", self._up, gauge=True)
        self._add("requests", "Attempts on a worker; 499 is a client that left", self._requests)
        self._add("refused_requests", "Requests that reached no worker", self._refused)
        self._add("retries", "Attempts after a failed one", lambda: [(tally.retries, {})])
        self._add("held_requests", "Requests waiting in the router", self._held, gauge=True)
        self._add("kv_events", "Event batches, and faults in the event stream", self._events)
        self._add("tokenizations", "Where prompts' tokens came from, and checks", self._tokenized)
        if recorder:
            self._add_insights(recorder)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def _add(self, name: str, text: str, read: Callable[[], Samples], gauge: bool = False) -> None:
        def observe(_: CallbackOptions) -> list[Observation]:
            return [Observation(value, labels) for value, labels in read()]

        if gauge:
            self._meter.create_observable_gauge(f"warmroute_{name}", [observe], description=text)
        else:
            self._meter.create_observable_counter(f"warmroute_{name}", [observe], description=text)

    def _add_insights(self, recorder: Recorder) -> None:
        def by(label: str, counts: Counter[Any]) -> Callable[[], Samples]:
            return lambda: [(count, {label: str(key)}) for key, count in counts.items()]

        self._add("cache_breaks", "Turns that lost their prefix", by("cause", recorder.breaks))
        self._add("cache_lost_tokens", "Tokens that breaks lost", by("cause", recorder.lost))
        self._add("insight_turns", "What became of turns' records", by("kind", recorder.counts))
        self._add(
            "stabiliser_saved_tokens",
            "Cached tokens that the client's own request would have lost",
            lambda: [(recorder.saved_tokens, {})],
        )

    def _field(self, name: str) -> Callable[[], Samples]:
        return lambda: [
            (describe_worker(worker, self._tally)[name], {"worker": worker.name})
            for worker in self._fleet.workers
        ]

    def _held(self) -> Samples:
        return [(self._fleet.scheduler.held, {})]

    def _up(self) -> Samples:
        return [(int(w.health is Health.UP), {"worker": w.name}) for w in self._fleet.workers]

    def _requests(self) -> Samples:
        self._tally.keep_only({worker.name for worker in self._fleet.workers})
        return [
            (count, {"worker": worker, "path": path, "status": str(status)})
            for (worker, path, status), count in self._tally.requests.items()
        ]

    def _refused(self) -> Samples:
        return [(count, {"status": str(status)}) for status, count in self._tally.refused.items()]

    def _events(self) -> Iterator[tuple[float, dict[str, str]]]:
        for worker in self._fleet.workers:
            for kind, count in worker.follower.counts.items() if worker.follower else ():
                yield count, {"worker": worker.name, "kind": kind}

    def _tokenized(self) -> Iterator[tuple[float, dict[str, str]]]:
        for model, reader in self._fleet.readers.all().items():
            for kind, count in reader.counts.items():
                yield count, {"model": model, "kind": kind}
