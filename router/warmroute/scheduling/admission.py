"""When a request is better off waiting in the router. docs/scheduling.md gives the reasoning.

Once conversations outgrow the caches, each cold one that is let in evicts another, which comes
back cold in its turn. Holding it keeps the others warm, until one ends or takes a long pause.
"""

from warmroute.scheduling.policies import Choice
from warmroute.scheduling.rates import prefill_work
from warmroute.scheduling.target import Target
from warmroute.scheduling.transfer import TRIAL_TOKENS, Plan, has_fast_pool, load_seconds

USABLE_CACHE = 0.95
# A request with this share of its last turn on a GPU goes at once, before that is evicted too.
_WARM_SHARE = 0.9
_SHORT_SECONDS = 0.25
# How long the conversation to be evicted must have rested, as multiples of the newcomer's time
# to load, and of the stall that its recompute causes. Both were set in the simulator.
_REST_PER_LOAD = 1.3
_REST_PER_STALL = 20.0
# A full worker is given a cold request only when it can start on it, since a request that waits
# there pins memory and blocks warm ones. These margins keep its link and GPU from idling.
_LINK_SECONDS = 0.5
_QUEUE_SECONDS = 1.0
# The same for a worker that has memory to spare.
_LONG_QUEUE_SECONDS = 5.0


def open_targets(choice: Choice) -> list[bool] | None:
    """Which workers can take the request now. None if there is no reason to ask."""
    known = min(choice.conversation.length or choice.tokens, choice.tokens)
    if max([match.cached_tokens for match in choice.matches]) >= _WARM_SHARE * known:
        return None
    ways = list(zip(choice.targets, choice.plans, strict=True))
    if all(_swamped(target, plan, choice.now) for target, plan in ways):
        return [False] * len(ways)
    if choice.habits.agentic < 0.5 or all(map(has_fast_pool, choice.targets)):
        return None
    own = choice.conversation.own(choice.tokens)
    return [_has_room(target, plan, own, choice) for target, plan in ways]


def _swamped(target: Target, plan: Plan, now: float) -> bool:
    return target.load.queue.backlog(now) > _LONG_QUEUE_SECONDS and plan.seconds > _SHORT_SECONDS


def _has_room(target: Target, plan: Plan, own: int, choice: Choice) -> bool:
    load, now = target.load, choice.now
    room = USABLE_CACHE * load.capacity - load.tokens - own
    if load.resting_tokens <= room or plan.seconds < _SHORT_SECONDS:
        return True
    if (room < 0 and load.requests) or load.queue.backlog(now) > _QUEUE_SECONDS:
        return False
    if plan.pool_tokens and load.link.backlog(now) > _LINK_SECONDS:
        return False
    stall = (plan.seconds - plan.load_seconds) * load.requests
    if target.pool and not plan.declines_pool:
        # Whoever is evicted will come back by loading.
        rest = _REST_PER_LOAD * (plan.seconds + stall)
    else:
        rest = plan.seconds + _REST_PER_STALL * stall
    return now - load.evicted_since(room) > min(rest, choice.habits.long_rest)


def awaits_pool(choice: Choice, best: int) -> bool:
    """Whether the best worker would recompute a prefix that it could soon load."""
    target, plan = choice.targets[best], choice.plans[best]
    if target.pool is None:
        return False
    for leader, match in zip(choice.targets, choice.matches, strict=True):
        gained = match.cached_tokens - max(plan.reused_tokens, choice.matches[best].pool_tokens)
        if gained <= TRIAL_TOKENS or leader.pool is not target.pool:
            continue
        if (wait := leader.load.pool_wait(match.keys, match.blocks, choice.now)) is not None:
            recompute = prefill_work(match.cached_tokens, plan.reused_tokens)
            recompute *= target.rates.prefill.scale
            # As everywhere, a recompute also delays whatever arrives next.
            return wait + load_seconds(target, gained, recompute) < 2 * recompute
    return False
