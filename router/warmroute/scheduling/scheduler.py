"""Admits and places requests, and keeps the books. The server and the simulator both run this."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from random import Random

from warmroute.index.pool import PoolHints
from warmroute.index.view import Index, Match
from warmroute.scheduling.conversations import Conversations
from warmroute.scheduling.cost import TimeCost
from warmroute.scheduling.load import Load, Write
from warmroute.scheduling.policies import Choice, LeastRequests, Policy, RoundRobin, lowest
from warmroute.scheduling.rates import ModelRates, Rates, decode_work, prefill_work
from warmroute.scheduling.request import Job, Request, Ticket, Usage
from warmroute.scheduling.target import Target, Tiers
from warmroute.scheduling.transfer import TRIAL_TOKENS, load_seconds, plan

POLICIES: dict[str, Callable[[], Policy]] = {
    "warmroute": TimeCost,
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
}

# How often `admit` must be called while requests are held.
TICK_SECONDS = 0.1
_TRIAL_SECONDS = 30.0
_LOOKAHEAD = 4
_MAX_HINTS = 100_000


class QueueFull(Exception):
    pass


class Scheduler:
    def __init__(
        self, policy: Policy, rng: Random, max_hold: float = 60.0, max_queue: int = 4096
    ) -> None:
        self.index = Index()
        self._policy = policy
        self._rng = rng
        self._max_hold = max_hold
        self._max_queue = max_queue
        self._held: dict[Request, None] = {}
        self._hinted: OrderedDict[int, Target] = OrderedDict()
        self._rates: defaultdict[str, ModelRates] = defaultdict(ModelRates)
        self._conversations: defaultdict[str, Conversations] = defaultdict(Conversations)
        self._pools: defaultdict[int, PoolHints] = defaultdict(PoolHints)

    @property
    def held(self) -> int:
        return len(self._held)

    def add_target(self, name: str) -> Target:
        """A worker of which nothing is known yet. `reset_target` makes it usable."""
        cache, host = self.index.add_cache(), self.index.add_cache()
        return Target(name, cache, host, Rates(ModelRates()), Load())

    def reset_target(
        self, target: Target, model: str, block_size: int, capacity: int, caching: bool = True
    ) -> None:
        """A new engine runs at the target's address, with room for `capacity` tokens."""
        target.cache.reset(model, block_size, capacity if caching else 0)
        target.host.reset(model, block_size, 0)
        target.rates = Rates(self._rates[model])
        target.load.capacity = capacity
        target.pool = None

    def set_tiers(self, target: Target, tiers: Tiers) -> None:
        target.host.capacity_tokens = tiers.host_tokens
        target.pool = pool = None if tiers.pool_id is None else self._pools[tiers.pool_id]
        if pool:
            pool.describe(tiers.pool_tokens, tiers.pool_epoch)

    def observe_loads(self, target: Target, tokens: float, seconds: float) -> None:
        """The worker's totals of tokens read from the pool, and of the time that took."""
        target.rates.loads.observe_totals(tokens, seconds)

    def submit(
        self, job: Job, targets: Sequence[Target], now: float, arrived: float | None = None
    ) -> Request:
        """`arrived` is for a retry, whose earlier wait counts towards `max_hold`."""
        matches = self._lookup(job, targets, now)
        conversations = self._conversations[job.model]
        block_size = targets[0].cache.block_size
        conversation = conversations.wake(matches[0].keys, block_size, job.opening, now)
        request = Request(job, targets, conversation, arrived or now, matches, now)
        if not self._try_place(request, now):
            if len(self._held) >= self._max_queue:
                conversations.end(conversation)
                raise QueueFull
            self._held[request] = None
        return request

    def admit(self, now: float) -> list[Request]:
        """The held requests that have a ticket now. Call it after each first token and release."""
        admitted = []
        refusals = 0
        for request in self._held:
            if self._try_place(request, now):
                admitted.append(request)
            elif (refusals := refusals + 1) == _LOOKAHEAD:
                break
        for request in admitted:
            del self._held[request]
        return admitted

    def retarget(self, request: Request, targets: Sequence[Target], now: float) -> None:
        """Other workers are now open to a held request."""
        request.targets = targets
        request.matches, request.matched_at = self._lookup(request.job, targets, now), now

    def withdraw(self, request: Request) -> None:
        """A held request is no longer wanted."""
        del self._held[request]
        self._conversations[request.job.model].end(request.conversation)

    def first_token(self, ticket: Ticket, now: float) -> None:
        """A stream has begun, so its prompt is computed."""
        ticket.first_token_at = now
        ticket.prefill_seconds = ticket.target.load.queue.first_token(ticket.prefill, now)
        if write := ticket.write:
            write.done_at, write.certain = now + write.seconds, True
        self._computed(ticket, now)

    def release(self, ticket: Ticket, answered: bool, usage: Usage | None, now: float) -> None:
        target, job = ticket.target, ticket.job
        if usage:
            _learn(ticket, usage, now)
        conversations = self._conversations[job.model]
        conversations.stop(ticket.conversation)
        if ticket.first_token_at is None:
            target.load.queue.remove(ticket.prefill, now)
            if ticket.write and not (answered and ticket.write.certain):
                ticket.write.done_at, ticket.write.certain = now, True
            if not answered:
                if ticket.load:
                    target.load.link.remove(ticket.load, now)
                target.cache.retract(ticket.claim)
                conversations.end(ticket.conversation)
                return
            self._computed(ticket, now)
        conversations.rest(ticket.conversation, ticket.match.keys, job.opening, now)

    def _lookup(self, job: Job, targets: Sequence[Target], now: float) -> list[Match]:
        return self.index.lookup(job.prompt, job.adapter, job.salt, targets, now)

    def _try_place(self, request: Request, now: float) -> bool:
        job, targets = request.job, request.targets
        tokens = job.prompt.token_count
        plans = [plan(tokens, m, t, now) for m, t in zip(request.matches, targets, strict=True)]
        choice = Choice(
            tokens,
            request.conversation,
            self._hinted.get(job.hint),
            self._conversations[job.model].habits,
            targets,
            request.matches,
            plans,
            now,
        )
        overdue = now - request.arrived >= self._max_hold - TICK_SECONDS
        admits = None if overdue else self._policy.admits(choice)
        if admits is not None and not any(admits):
            return False
        if request.matched_at != now:
            # A lookup is too dear for every tick, so it is repeated only when it would matter.
            request.matches, request.matched_at = self._lookup(job, targets, now), now
            return self._try_place(request, now)
        scores = self._policy.scores(choice)
        if admits is not None:
            scores = [score if ok else math.inf for score, ok in zip(scores, admits, strict=True)]
        request.ticket = self._book(job, choice, scores)
        return True

    def _book(self, job: Job, choice: Choice, scores: Sequence[float]) -> Ticket:
        chosen, now = lowest(scores, self._rng), choice.now
        target, match, way = choice.targets[chosen], choice.matches[chosen], choice.plans[chosen]
        load, rates = target.load, target.rates
        self._conversations[job.model].run(choice.conversation, load, choice.tokens)
        queued = load.queue.wait(now) > 0
        to_first_token = rates.first_token_seconds(way.work)
        loading = None
        if way.pool_tokens:
            to_first_token += load.link.backlog(now) + way.load_seconds
            loading = load.link.add(way.load_seconds, 0, False, now)
        prefill = load.queue.add(way.work * rates.prefill.scale, to_first_token, job.streamed, now)
        limit = None
        if way.declines_pool:
            limit = match.host_tokens - match.cached_tokens
            # A pool that is never read would never be seen to recover.
            if (
                match.pool_tokens > match.host_tokens
                and now - rates.loads.tried_at > _TRIAL_SECONDS
            ):
                rates.loads.tried_at = now
                limit += TRIAL_TOKENS
        if job.hint:
            self._hinted[job.hint] = target
            self._hinted.move_to_end(job.hint)
            if len(self._hinted) > _MAX_HINTS:
                self._hinted.popitem(last=False)
        write = None
        if target.pool and (cold := choice.tokens - way.reused_tokens) > TRIAL_TOKENS:
            seconds = load_seconds(target, cold, way.work * rates.prefill.scale)
            start, done_at = match.blocks, now + prefill.expected_wait + seconds
            load.forget_writes(now)
            load.writes.append(
                write := Write(match.keys, start, seconds, done_at, not job.streamed)
            )
        claim = target.cache.claim(match.keys, match.blocks)
        return Ticket(
            job,
            target,
            match,
            way,
            choice,
            scores,
            choice.conversation,
            claim,
            prefill,
            loading,
            write,
            limit,
            queued,
        )

    def _computed(self, ticket: Ticket, now: float) -> None:
        target = ticket.target
        target.cache.fulfil(ticket.claim)
        if ticket.load:
            target.load.link.remove(ticket.load, now)
        if target.pool:
            target.pool.record(ticket.match.keys, target.cache.block_size, now)


def _learn(ticket: Ticket, usage: Usage, now: float) -> None:
    rates, way = ticket.target.rates, ticket.plan
    cached = ticket.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
    if way.pool_tokens and usage.cached_tokens is not None:
        rates.loads.observe_outcome(way.pool_tokens, cached - ticket.match.host_tokens)
    prefill = prefill_work(usage.prompt_tokens, min(cached, usage.prompt_tokens))
    # The first output token comes with the prefill.
    decode = decode_work(max(usage.output_tokens - 1, 0), ticket.target.load.tokens)
    rates.observe_output(usage.output_tokens)
    # Time spent loading says nothing about the speed of prefill.
    loaded = ticket.target.pool is not None and cached > ticket.match.host_tokens + TRIAL_TOKENS
    if ticket.first_token_at is not None:
        if not loaded:
            rates.observe_prefill(prefill, ticket.prefill_seconds)
        if decode:
            rates.decode.observe(decode, now - ticket.first_token_at)
    elif not (ticket.queued or loaded):
        rates.observe_whole(prefill, decode, now - ticket.prefill.sent)
