"""Metrics read from the router's own state when they are asked for, off the request path."""

from collections.abc import Iterator, Mapping
from typing import Any

from warmroute.admin.state import describe_worker
from warmroute.fleet.fleet import Fleet
from warmroute.fleet.worker import Health
from warmroute.insights.recorder import Recorder
from warmroute.proxy.tally import Tally
from warmroute.telemetry.series import Numbers, Samples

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


def read_state(fleet: Fleet, tally: Tally, recorder: Recorder | None) -> list[Numbers]:
    """Only for the event loop's thread, which is the one that changes all of this."""
    tally.keep_only({worker.name for worker in fleet.workers})
    return [*_workers(fleet, tally), *_traffic(fleet, tally), *_insights(recorder)]


def _metric(name: str, text: str, samples: Samples, gauge: bool = False) -> Numbers:
    return Numbers(f"warmroute_{name}", text, list(samples), gauge)


def _by(label: str, counts: Mapping[Any, int], **others: str) -> Samples:
    return [(count, {label: str(key), **others}) for key, count in counts.items()]


def _workers(fleet: Fleet, tally: Tally) -> Iterator[Numbers]:
    states = [(describe_worker(w, tally), {"worker": w.name}) for w in fleet.workers]
    for name, text in (_GAUGES | _COUNTERS).items():
        samples = [(state[name], labels) for state, labels in states]
        yield _metric(f"worker_{name}", text, samples, gauge=name in _GAUGES)
    up = [(int(state["health"] is Health.UP), labels) for state, labels in states]
    yield _metric("worker_up", "Whether the worker passes its checks", up, gauge=True)
    events = [
        sample
        for state, labels in states
        for sample in _by("kind", state["events"] or {}, **labels)
    ]
    yield _metric("kv_events", "Event batches, and faults in the event stream", events)


def _traffic(fleet: Fleet, tally: Tally) -> Iterator[Numbers]:
    attempts = [
        (count, {"worker": worker, "path": path, "status": str(status)})
        for (worker, path, status), count in tally.requests.items()
    ]
    yield _metric("requests", "Attempts on a worker; 499 is a client that left", attempts)
    refused = _by("status", tally.refused)
    yield _metric("refused_requests", "Requests that reached no worker", refused)
    yield _metric("retries", "Attempts after a failed one", [(tally.retries, {})])
    held = fleet.scheduler.held
    yield _metric("held_requests", "Requests waiting in the router", [(held, {})], gauge=True)
    tokenized = [
        sample
        for model, reader in fleet.readers.all().items()
        for sample in _by("kind", reader.counts, model=model)
    ]
    yield _metric("tokenizations", "Where prompts' tokens came from, and checks", tokenized)


def _insights(recorder: Recorder | None) -> Iterator[Numbers]:
    if recorder is None:
        return
    yield _metric("cache_breaks", "Turns that lost their prefix", _by("cause", recorder.breaks))
    yield _metric("cache_lost_tokens", "Tokens that breaks lost", _by("cause", recorder.lost))
    yield _metric("insight_turns", "What became of turns' records", _by("kind", recorder.counts))
    yield _metric(
        "stabiliser_saved_tokens",
        "Cached tokens that the client's own request would have lost",
        [(recorder.saved_tokens, {})],
    )
