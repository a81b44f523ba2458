"""Whether a worker should load what it lacks from a lower tier, or compute it again."""

from typing import NamedTuple

from warmroute.index.view import Match
from warmroute.scheduling.rates import HELD_TOKEN_SECONDS, prefill_work
from warmroute.scheduling.target import Target

# Host memory is a few tens of GB/s away: reference seconds for one token's KV.
_HOST_TOKEN_WORK = 5e-6
# Until a load has been timed, it is taken to last this share of the recompute that it saves.
_UNTIMED_SHARE = 0.25
# Smaller loads are never declined. They cost little, and keep the pool's speed measured.
TRIAL_TOKENS = 1024
_TRIAL_SECONDS = 30.0
_FAST_POOL = 1.5


class Plan(NamedTuple):
    """How a worker would get through a prompt."""

    reused_tokens: int
    # Reference seconds on the GPU.
    work: float
    # Real seconds for that and for the load from the pool, without waits.
    seconds: float
    pool_tokens: int = 0
    load_seconds: float = 0.0
    declines_pool: bool = False


def load_seconds(target: Target, tokens: int, recompute_seconds: float) -> float:
    per_token = target.rates.loads.token_seconds
    return recompute_seconds * _UNTIMED_SHARE if per_token is None else tokens * per_token


def has_fast_pool(target: Target) -> bool:
    """Whether the link would keep up with the GPU even if every turn had to load.

    It does if loading a token takes not much longer than a reply spends reading it.
    """
    rates = target.rates
    if target.pool is None or rates.loads.token_seconds is None or rates.loads.trust < 0.5:
        return False
    reading = rates.model.output_tokens * HELD_TOKEN_SECONDS * rates.decode.scale
    return rates.loads.token_seconds <= _FAST_POOL * reading


def plan(tokens: int, match: Match, target: Target, now: float) -> Plan:
    local, scale = match.host_tokens, target.rates.prefill.scale
    work = prefill_work(tokens, local) + (local - match.cached_tokens) * _HOST_TOKEN_WORK
    if target.pool is None:
        return Plan(local, work, work * scale)
    # The pool may hold more than we know of, so a slow one is declined even without a hint.
    reach = match.pool_tokens if match.pool_tokens > local else tokens
    load, saved = target.load, prefill_work(reach, local)
    loading = load_seconds(target, reach - local, saved * scale)
    # A load delays only its own request; a recompute also stalls each request that is running.
    alternative = load.queue.backlog(now) + saved * scale * (1 + load.requests)
    if load.link.backlog(now) + loading > alternative and reach - local > TRIAL_TOKENS:
        return Plan(local, work, work * scale, declines_pool=True)
    if match.pool_tokens == local:
        return Plan(local, work, work * scale)
    trust = target.rates.loads.trust
    work -= trust * saved
    return Plan(
        reach if trust >= 0.5 else local, work, work * scale + loading, reach - local, loading
    )


def load_limit(plan: Plan, match: Match, target: Target, now: float) -> int | None:
    """The `max_load_tokens` that makes the worker follow the plan, if it needs one."""
    if not plan.declines_pool:
        return None
    limit, loads = match.host_tokens - match.cached_tokens, target.rates.loads
    # A pool that is never read would never be seen to recover.
    if match.pool_tokens > match.host_tokens and now - loads.tried_at > _TRIAL_SECONDS:
        loads.tried_at = now
        limit += TRIAL_TOKENS
    return limit
