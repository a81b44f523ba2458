"""When a request is better off waiting in the router. docs/scheduling.md gives the reasoning.

Once conversations outgrow the caches, each cold one that is let in evicts another, which comes
back cold in its turn. Holding it keeps the others warm, until a conversation ends or pauses long.
"""

from collections.abc import Sequence

from warmroute.index.view import Match
from warmroute.scheduling.policies import Choice
from warmroute.scheduling.rates import prefill_work
from warmroute.scheduling.target import Target
from warmroute.scheduling.transfer import TRIAL_TOKENS, Plan, load_seconds

USABLE_CACHE = 0.95
# Below this share of requests that continue a conversation, there is little to keep warm.
_CONVERSATIONAL = 0.6
K = 2.0
SMALL = 0.25
LINK = 0.5
QUEUE = 1.0
WARM = 0.5


def open_targets(choice: Choice) -> list[bool] | None:
    """Which workers have room for the request. None if it need not wait for room."""
    if choice.habits.continuing < _CONVERSATIONAL:
        return None
    if max([match.cached_tokens for match in choice.matches]) >= WARM * choice.tokens:
        return None
    return [
        _has_room(choice, target, match, plan)
        for target, match, plan in zip(choice.targets, choice.matches, choice.plans, strict=True)
    ]


def _has_room(choice: Choice, target: Target, match: Match, plan: Plan) -> bool:
    load, now = target.load, choice.now
    own = choice.conversation.own(choice.tokens)
    room = USABLE_CACHE * load.capacity - load.tokens - own
    if load.resting_tokens <= room:
        return True
    seconds = plan.work * target.rates.prefill.scale
    if seconds + plan.load_seconds < SMALL:
        return True
    if room < 0 or (plan.pool_tokens and load.link.backlog(now) > LINK):
        return False
    if load.queue.backlog(now) > QUEUE:
        return False
    harm = K * (seconds * (1 + load.requests) + plan.load_seconds)
    return harm < choice.habits.mean_rest or harm < now - load.evicted_since(room)


def awaits_pool(choice: Choice, best: int) -> bool:
    """Whether the best worker would recompute a prefix that it could soon load."""
    target, plan = choice.targets[best], choice.plans[best]
    for leader, match in zip(choice.targets, choice.matches, strict=True):
        gained = match.cached_tokens - plan.reused_tokens
        if gained <= TRIAL_TOKENS or leader is target or leader.pool is not target.pool:
            continue
        if (wait := leader.load.pool_wait(match.keys, match.blocks, choice.now)) is not None:
            recompute = prefill_work(match.cached_tokens, plan.reused_tokens)
            recompute *= target.rates.prefill.scale
            # As everywhere, a recompute also delays whatever arrives next.
            return wait + load_seconds(target, gained, recompute) < 2 * recompute
    return False


def may_await_pool(targets: Sequence[Target]) -> bool:
    return any(target.load.writes for target in targets)
