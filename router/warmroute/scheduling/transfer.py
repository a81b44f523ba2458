"""Whether a worker should load what it lacks from a lower tier, or compute it again."""

from typing import NamedTuple

from warmroute.index.view import Match
from warmroute.scheduling.rates import prefill_work
from warmroute.scheduling.target import Target

# Host memory is a few tens of GB/s away: reference seconds for one token's KV.
_HOST_TOKEN_WORK = 5e-6
# Until a load has been timed, it is taken to last this share of the recompute that it saves.
_UNTIMED_SHARE = 0.25
# Smaller loads are never declined. They cost little, and keep the pool's speed measured.
TRIAL_TOKENS = 1024


class Plan(NamedTuple):
    """How a worker would get through a prompt."""

    reused_tokens: int
    # Reference seconds on the GPU.
    work: float
    pool_tokens: int = 0
    load_seconds: float = 0.0
    declines_pool: bool = False


def load_seconds(target: Target, tokens: int, recompute_seconds: float) -> float:
    per_token = target.rates.loads.token_seconds
    return recompute_seconds * _UNTIMED_SHARE if per_token is None else tokens * per_token


def plan(tokens: int, match: Match, target: Target, now: float) -> Plan:
    local = match.host_tokens
    work = prefill_work(tokens, local) + (local - match.cached_tokens) * _HOST_TOKEN_WORK
    if target.pool is None:
        return Plan(local, work)
    # The pool may hold more than we know of, so a slow one is declined even without a hint.
    reach = match.pool_tokens if match.pool_tokens > local else tokens
    rates, load = target.rates, target.load
    saved = prefill_work(reach, local)
    recompute = saved * rates.prefill.scale
    seconds = load_seconds(target, reach - local, recompute)
    # A load delays only its own request; a recompute also stalls each request that is running.
    alternative = load.queue.backlog(now) + recompute * (1 + load.requests)
    if load.link.backlog(now) + seconds > alternative and reach - local > TRIAL_TOKENS:
        return Plan(local, work, declines_pool=True)
    if match.pool_tokens == local:
        return Plan(local, work)
    trust = rates.loads.trust
    return Plan(reach if trust >= 0.5 else local, work - trust * saved, reach - local, seconds)
