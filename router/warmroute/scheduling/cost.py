"""The default policy: one cost in seconds for each worker.

The cost is this request's own delay there, plus the delay that it causes other conversations.
docs/scheduling.md explains each term.
"""

import math
from collections.abc import Sequence

from warmroute.scheduling.admission import USABLE_CACHE, awaits_pool, open_targets
from warmroute.scheduling.load import Load
from warmroute.scheduling.policies import Choice
from warmroute.scheduling.rates import HELD_TOKEN_SECONDS, prefill_work

# Work delays its own request and, even on an idle worker, whatever arrives next.
_ALWAYS_DELAYED = 2
# A load delays each request held for its worker, and the turns that would follow those.
_HELD_WEIGHT = 10
_LEAST_DECODE_WEIGHT = 0.03
# An evicted conversation is recomputed, and evicts another when it is.
_EVICTION_ROUNDS = 2
# One warm prefix would draw every conversation. A worker may have this many more than a colder
# one, or than one as warm; each further one costs reference seconds for all its turns to come.
_SLACK_OVER_COLDER = 7
_SLACK_OVER_EQUAL = 1
_SLACK_SHARE = 0.25
_CROWD_WORK = 0.5
# Smaller gains are within the error of the estimates, and would move conversations to and fro.
_MOVE_SECONDS = 0.25


class TimeCost:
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
    tokens, now, habits = choice.tokens, choice.now, choice.habits
    own, soon = choice.conversation.own(tokens), habits.back_soon
    # An agent waits for the whole reply, so delays after the first token count in full.
    # Otherwise the first token is what is felt, and those delays only break ties.
    after = max(habits.agentic, _LEAST_DECODE_WEIGHT)
    # Reference seconds to recompute one token of a conversation like this one.
    token_work = prefill_work(tokens, 0) / max(tokens, 1)
    link_delayed = _ALWAYS_DELAYED + _HELD_WEIGHT * choice.held / len(choice.targets)
    home = _warm_home(choice)

    costs = []
    for target, plan, excess in zip(choice.targets, choice.plans, _excesses(choice), strict=True):
        load, rates = target.load, target.rates
        work = plan.work
        live = load.tokens + after * habits.returning * load.resting_tokens
        if (overflow := live + own - USABLE_CACHE * load.capacity) > 0:
            work += _EVICTION_ROUNDS * min(overflow, own, live) * token_work
        batch = load.requests + soon * len(load.rests)
        work = work * (_ALWAYS_DELAYED + after * batch) + _CROWD_WORK * excess
        # Every decode step reads the KV of the whole batch: ours theirs, and theirs ours.
        read = load.tokens + soon * load.resting_tokens + own * (1 + batch)
        decode = after * rates.model.output_tokens * HELD_TOKEN_SECONDS * read
        cost = load.queue.wait(now) + work * rates.prefill.scale + decode * rates.decode.scale
        if plan.pool_tokens:
            cost += load.link.backlog(now) + plan.load_seconds * link_delayed
        costs.append(cost if home in (None, load) else cost + _MOVE_SECONDS)
    return costs


def _excesses(choice: Choice) -> list[float]:
    """How many conversations each worker has beyond its fair share, given its speed."""
    returning = choice.habits.returning
    crowds = [t.load.requests + returning * len(t.load.rests) for t in choice.targets]
    scales = [target.rates.prefill.scale for target in choice.targets]
    fastest = min(scales)
    burdens = [crowd * scale / fastest for crowd, scale in zip(crowds, scales, strict=True)]
    cached = [match.cached_tokens for match in choice.matches]
    warmest, lightest = max(cached), min(burdens)
    lightest_warm = min([b for b, tokens in zip(burdens, cached, strict=True) if tokens == warmest])
    fair = min(
        lightest + max(_SLACK_OVER_COLDER, _SLACK_SHARE * lightest),
        lightest_warm + max(_SLACK_OVER_EQUAL, _SLACK_SHARE * lightest_warm),
    )
    return [burden - fair if burden > fair else 0.0 for burden in burdens]


def _warm_home(choice: Choice) -> Load | None:
    """Where its last turn ran or its hint points, unless another worker holds more of it."""
    home = choice.conversation.home or (choice.hinted.load if choice.hinted else None)
    for target, match in zip(choice.targets, choice.matches, strict=True):
        if target.load is home:
            warmest = max([other.cached_tokens for other in choice.matches])
            return home if match.cached_tokens == warmest else None
    return None
