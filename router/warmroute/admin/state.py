"""The router's state as plain data, for the admin API and the metrics."""

import time
from dataclasses import asdict

from warmroute.api import Body
from warmroute.fleet.worker import Worker
from warmroute.proxy.tally import Tally
from warmroute.scheduling.rates import prefill_work

# The prompt length at which the learned prefill speed is quoted.
_QUOTED_TOKENS = 4096


def describe_worker(worker: Worker, tally: Tally) -> Body:
    cache, load, rates = worker.target.cache, worker.target.load, worker.target.rates
    seconds = prefill_work(_QUOTED_TOKENS, 0) * rates.prefill.scale
    return {
        "name": worker.name,
        "id": worker.id,
        "url": worker.client.url,
        "health": worker.health,
        "draining": worker.draining,
        "problem": worker.problem,
        "models": list(worker.models.cards) if worker.models else [],
        "in_flight": worker.in_flight,
        "running_conversations": load.requests,
        "resting_conversations": load.resting,
        "prefill_wait_seconds": round(load.queue.wait(time.monotonic()), 4),
        "prefill_tokens_per_second": round(_QUOTED_TOKENS / seconds),
        "block_size": cache.block_size if worker.models else None,
        "capacity_tokens": load.capacity,
        "confirmed_blocks": cache.confirmed_blocks,
        "assumed_blocks": cache.assumed_blocks,
        "host_blocks": worker.target.host.confirmed_blocks,
        "pool": _describe_pool(worker),
        "events": dict(worker.follower.counts) if worker.follower else None,
        **asdict(tally.tokens[worker.name]),
    }


def _describe_pool(worker: Worker) -> Body | None:
    if worker.metrics.pool_kind is None:
        return None
    pool, loads = worker.target.pool, worker.target.rates.loads
    return {
        "kind": worker.metrics.pool_kind,
        "up": pool is not None,
        "modelled_tokens": pool.tokens if pool else 0,
        "capacity_tokens": pool.capacity_tokens if pool else 0,
        "load_tokens_per_second": round(1 / loads.token_seconds) if loads.token_seconds else None,
        "hit_share": round(loads.trust, 3),
    }
