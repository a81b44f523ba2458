"""The default policy: one cost in seconds for each worker.

The cost is this request's own delay there, plus the delay that it causes other conversations.
docs/scheduling.md explains each term.
"""

import math
from collections.abc import Sequence

from warmroute.scheduling.admission import USABLE_CACHE, awaits_pool, open_targets
from warmroute.scheduling.fairness import excess_conversations
from warmroute.scheduling.load import Load
from warmroute.scheduling.policies import Choice
from warmroute.scheduling.rates import HELD_TOKEN_SECONDS, decode_work, prefill_work
from warmroute.scheduling.target import Target
from warmroute.scheduling.transfer import has_fast_pool

# Work delays its own request and, even on an idle worker, whatever arrives next.
_ALWAYS_DELAYED = 2
# A load delays each request held for its worker, and the turns that would follow those.
_HELD_WEIGHT = 10
# What delays after the first token, and crowding, still count for among single requests.
_LEAST_WEIGHT = 0.03
# An evicted conversation is recomputed, and evicts another when it is.
_EVICTION_ROUNDS = 2
_ROOMY = 0.6
# Reference seconds for each conversation past a worker's fair share, over its turns to come.
_CROWD_WORK = 0.8
# Smaller gains are within the error of the estimates, and would move conversations to and fro.
_MOVE_SECONDS = 0.25


class TimeCost:
    shortlists = True

    def scores(self, choice: Choice) -> Sequence[float] | None:
        room = open_targets(choice) if choice.may_hold else None
        if room is not None and not any(room):
            return None
        costs = _costs(choice)
        if room is not None:
            costs = [cost if ok else math.inf for cost, ok in zip(costs, room, strict=True)]
        if choice.may_hold and awaits_pool(choice, costs.index(min(costs))):
            return None
        return costs


def _costs(choice: Choice) -> list[float]:
    tokens, now, habits, targets = choice.tokens, choice.now, choice.habits, choice.targets
    own = choice.conversation.own(tokens)
    # An agent waits for the whole reply, so delays after the first token count in full.
    # Otherwise the first token is what is felt, and those delays only break ties.
    after = max(habits.agentic, _LEAST_WEIGHT)
    # With a fast pool a resting conversation can go on anywhere, so it burdens no worker.
    tied = not all(map(has_fast_pool, targets))
    soon = tied * habits.back_soon
    excesses = excess_conversations(choice, tied * habits.returning)
    evictions = _evictions(choice, own, tied * after * habits.returning)
    crowding = _CROWD_WORK * max(habits.returning, _LEAST_WEIGHT)
    link_delayed = _ALWAYS_DELAYED + _HELD_WEIGHT * choice.held
    home = _warm_home(choice)

    costs = []
    for target, plan, excess, evicted in zip(
        targets, choice.plans, excesses, evictions, strict=True
    ):
        load, rates = target.load, target.rates
        batch = load.requests + soon * len(load.rests)
        work = (plan.work + evicted) * (_ALWAYS_DELAYED + after * batch) + crowding * excess
        # Every decode step reads the KV of the whole batch: ours theirs, and theirs ours.
        read = load.tokens + soon * load.resting_tokens + own * (1 + batch)
        decode = after * rates.model.output_tokens * HELD_TOKEN_SECONDS * read
        cost = load.queue.wait(now) + work * rates.prefill.scale + decode * rates.decode.scale
        cost += _memory_wait(target, max(own, tokens - plan.reused_tokens))
        if plan.pool_tokens:
            cost += load.link.backlog(now) + plan.load_seconds * link_delayed
        costs.append(cost if home in (None, load) else cost + _MOVE_SECONDS)
    return costs


def _memory_wait(target: Target, needed: int) -> float:
    """If running requests fill the worker's memory, the time until enough of them have ended."""
    load, rates = target.load, target.rates
    running = load.tokens + load.shared_tokens + load.requests * rates.model.output_tokens
    if (short := running + needed - USABLE_CACHE * load.capacity) <= 0 or not load.requests:
        return 0.0
    reply = decode_work(rates.model.output_tokens, running) * rates.decode.scale
    return reply * min(short / running, 1)


def _evictions(choice: Choice, own: int, returning: float) -> list[float]:
    """Reference seconds to recompute the live tokens that this request pushes out of each cache."""
    loads = [target.load for target in choice.targets]
    lives = [load.tokens + returning * load.resting_tokens for load in loads]
    # Where all caches are nearly full, a conversation that moves only takes its pressure along.
    # What it already holds is then not charged.
    roomy = any(
        live + own < _ROOMY * load.capacity for load, live in zip(loads, lives, strict=True)
    )
    token_work = _EVICTION_ROUNDS * prefill_work(choice.tokens, 0) / max(choice.tokens, 1)
    works = []
    for load, live, match in zip(loads, lives, choice.matches, strict=True):
        overflow = live + own - USABLE_CACHE * load.capacity
        added = own if roomy else choice.tokens - match.cached_tokens
        works.append(token_work * min(overflow, added, live) if overflow > 0 else 0.0)
    return works


def _warm_home(choice: Choice) -> Load | None:
    """Where its last turn ran or its hint points, unless another worker holds more of it."""
    home = choice.conversation.home or (choice.hinted.load if choice.hinted else None)
    for target, match in zip(choice.targets, choice.matches, strict=True):
        if target.load is home:
            warmest = max([other.cached_tokens for other in choice.matches])
            return home if match.cached_tokens == warmest else None
    return None
