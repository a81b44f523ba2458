"""The default policy: one cost in seconds for each worker.

The cost is this request's own delay there, plus the delay that it causes the worker's other
conversations. docs/architecture.md explains each term.
"""

from collections.abc import Sequence

from warmroute.scheduling.admission import USABLE_CACHE, awaits_pool, may_await_pool, open_targets
from warmroute.scheduling.load import Load
from warmroute.scheduling.policies import Choice, Policy
from warmroute.scheduling.rates import HELD_TOKEN_SECONDS, prefill_work

# Prefill delays its own request and, even on an idle worker, whatever arrives next.
_ALWAYS_DELAYED = 2
# An evicted conversation is recomputed, and evicts another when it is.
_EVICTION_ROUNDS = 2
# One warm prefix would draw every conversation. It may draw this many more than the emptiest
# worker has; each further one costs reference seconds for all the turns that it will stay.
_CROWD_SLACK = 7
_CROWD_SLACK_SHARE = 0.25
_CROWD_WORK = 0.5
# Smaller gains are within the error of the estimates, and would move conversations to and fro.
_MOVE_SECONDS = 0.25


class TimeCost(Policy):
    def admits(self, choice: Choice) -> Sequence[bool] | None:
        room = open_targets(choice)
        if (room is None or any(room)) and may_await_pool(choice.targets):
            scores = self.scores(choice)
            allowed = [at for at in range(len(scores)) if room is None or room[at]]
            if awaits_pool(choice, min(allowed, key=scores.__getitem__)):
                return ()
        return room

    def scores(self, choice: Choice) -> Sequence[float]:
        tokens, now, returning = choice.tokens, choice.now, choice.habits.returning
        own = choice.conversation.own(tokens)
        # Reference seconds to recompute one token of a conversation like this one.
        token_work = prefill_work(tokens, 0) / max(tokens, 1)
        crowds = [t.load.requests + returning * t.load.resting for t in choice.targets]
        emptiest = min(crowds)
        roomy = emptiest + max(_CROWD_SLACK, _CROWD_SLACK_SHARE * emptiest)
        home = _warm_home(choice)

        costs = []
        for target, plan, crowd in zip(choice.targets, choice.plans, crowds, strict=True):
            load, rates = target.load, target.rates
            held = load.tokens + returning * load.resting_tokens
            overflow = held + own - USABLE_CACHE * load.capacity
            work = plan.work
            if overflow > 0:
                work += _EVICTION_ROUNDS * min(overflow, own, held) * token_work
            work *= _ALWAYS_DELAYED + crowd
            if crowd > roomy:
                work += _CROWD_WORK * (crowd - roomy)
            # Every decode step reads the KV of the whole batch: ours theirs, and theirs ours.
            decode = rates.model.output_tokens * HELD_TOKEN_SECONDS * (held + own * (1 + crowd))
            cost = load.queue.wait(now) + work * rates.prefill.scale + decode * rates.decode.scale
            if plan.pool_tokens:
                cost += load.link.backlog(now) + plan.load_seconds * _ALWAYS_DELAYED
            costs.append(cost if home in (None, load) else cost + _MOVE_SECONDS)
        return costs


def _warm_home(choice: Choice) -> Load | None:
    """Where its last turn ran or its hint points, unless another worker holds more of it."""
    home = choice.conversation.home or (choice.hinted.load if choice.hinted else None)
    for target, match in zip(choice.targets, choice.matches, strict=True):
        if target.load is home:
            warmest = max([other.cached_tokens for other in choice.matches])
            return target.load if match.cached_tokens == warmest else None
    return None
