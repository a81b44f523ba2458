"""Admits and places requests. The server and the simulator both run this."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from random import Random

from warmroute.index.pool import PoolHints
from warmroute.index.view import Index
from warmroute.scheduling import booking
from warmroute.scheduling.conversations import Conversation, Conversations
from warmroute.scheduling.cost import TimeCost
from warmroute.scheduling.held import HeldQueue
from warmroute.scheduling.load import Load
from warmroute.scheduling.policies import Choice, LeastRequests, Policy, RoundRobin, lowest
from warmroute.scheduling.rates import ModelRates, Rates
from warmroute.scheduling.request import Job, Request, Ticket, Usage
from warmroute.scheduling.shortlist import Shortlist
from warmroute.scheduling.target import Target, Tiers
from warmroute.scheduling.transfer import plan

POLICIES: dict[str, Callable[[], Policy]] = {
    "warmroute": TimeCost,
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
}

# How often `admit` must be called while requests are held.
TICK_SECONDS = 0.2
# If this many in turn must go on waiting, so must those behind them that have the same workers.
_LOOKAHEAD = 3
_MAX_HINTS = 100_000


class QueueFull(Exception):
    pass


class Scheduler:
    def __init__(
        self, policy: Policy, rng: Random, max_hold: float = 60.0, max_queue: int = 4096
    ) -> None:
        self.index = Index()
        self.held = 0
        self.held_elsewhere = 0
        # For telling replicas that load has changed, and that a conversation has woken or rests.
        self.on_change: Callable[[], None] = lambda: None
        self.on_wake: Callable[[str, Conversation], None] = lambda model, conversation: None
        self.on_rest: Callable[[Ticket], None] = lambda ticket: None
        self._policy = policy
        self._rng = rng
        # The last tick before the limit lets a request go.
        self._patience = max_hold - TICK_SECONDS
        self._max_queue = max_queue
        self._hinted: OrderedDict[int, Target] = OrderedDict()
        self._pools: defaultdict[int, PoolHints] = defaultdict(PoolHints)
        # By model.
        self._queues: defaultdict[str, HeldQueue] = defaultdict(HeldQueue)
        self._shortlists: defaultdict[str, Shortlist] = defaultdict(Shortlist)
        self._rates: defaultdict[str, ModelRates] = defaultdict(ModelRates)
        self.conversations: defaultdict[str, Conversations] = defaultdict(Conversations)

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

    def remove_target(self, target: Target) -> None:
        """It must have no requests."""
        self.index.remove_cache(target.cache)
        self.index.remove_cache(target.host)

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
        lookup = self.index.lookup(job.prompt, job.adapter, job.salt)
        conversations, cache = self.conversations[job.model], targets[0].cache
        conversation = conversations.wake(
            lookup.walk(cache).keys, cache.block_size, job.opening, now
        )
        if conversation.marks:
            self.on_wake(job.model, conversation)
        offered: Sequence[Target] = (targets := tuple(targets))
        if self._policy.shortlists:
            hinted = self._hinted.get(job.hint)
            favourites = conversation.home, hinted.load if hinted else None
            offered = self._shortlists[job.model].pick(targets, lookup, favourites)
        matches = lookup.matches(offered, now)
        request = Request(job, targets, conversation, arrived or now, offered, matches, now)
        choice = self._try_place(request, now)
        if request.ticket is None and len(offered) < len(targets):
            # Only the whole fleet can show that no worker has room.
            self.retarget(request, targets, now)
            choice = self._try_place(request, now)
        if request.ticket is None:
            queue = self._queues[job.model]
            # A tenant that fills the queue must not shut out the others, who may overfill it.
            share = self._max_queue / (len(queue.tenants) + (job.tenant not in queue.tenants))
            most = self._max_queue * (1 if queue.tenants[job.tenant] >= share else 2)
            if self.held >= most:
                conversations.end(conversation)
                raise QueueFull
            queue.add(request, min([way.seconds for way in choice.plans]))
            self.held += 1
        return request

    def admit(self, now: float) -> list[Request]:
        """The held requests that have a ticket now."""
        admitted = []
        for queue in self._queues.values():
            # By the workers open to a request, since one may be pinned to a busy worker.
            refusals: Counter[tuple[Target, ...]] = Counter()
            for request in queue.in_turn(overdue=now - self._patience):
                if refusals[request.targets] == _LOOKAHEAD:
                    continue
                self._try_place(request, now)
                if request.ticket:
                    queue.remove(request)
                    self.held -= 1
                    admitted.append(request)
                else:
                    refusals[request.targets] += 1
        return admitted

    def retarget(self, request: Request, targets: Sequence[Target], now: float) -> None:
        """Other workers are now open to a held request."""
        lookup = self.index.lookup(request.job.prompt, request.job.adapter, request.job.salt)
        request.targets = request.offered = tuple(targets)
        request.matches, request.matched_at = lookup.matches(targets, now), now

    def withdraw(self, request: Request) -> None:
        """A held request is no longer wanted."""
        self._queues[request.job.model].remove(request)
        self.held -= 1
        self.conversations[request.job.model].end(request.conversation)

    def first_token(self, ticket: Ticket, now: float) -> None:
        """A stream has begun, so its prompt is computed."""
        booking.mark_first_token(ticket, now)
        self.on_change()

    def release(self, ticket: Ticket, answered: bool, usage: Usage | None, now: float) -> None:
        if usage:
            booking.learn(ticket, usage, now)
        conversations = self.conversations[ticket.job.model]
        conversations.stop(ticket.conversation, now - ticket.prefill.sent)
        if booking.close(ticket, answered, now):
            conversations.rest(ticket.conversation, ticket.match.keys, ticket.job.opening, now)
            self.on_rest(ticket)
        else:
            conversations.end(ticket.conversation)
        self.on_change()

    def _try_place(self, request: Request, now: float) -> Choice:
        """Gives the request a ticket, unless the policy holds it."""
        job, targets, matches = request.job, request.offered, request.matches
        tokens, conversations = job.prompt.token_count, self.conversations[job.model]
        choice = Choice(
            tokens=tokens,
            conversation=request.conversation,
            hinted=self._hinted.get(job.hint),
            habits=conversations.habits,
            targets=targets,
            matches=matches,
            plans=[plan(tokens, m, t, now) for m, t in zip(matches, targets, strict=True)],
            held=(len(self._queues[job.model]) + self.held_elsewhere) / len(request.targets),
            may_hold=request.arrived > now - self._patience,
            now=now,
        )
        if (scores := self._policy.scores(choice)) is None:
            return choice
        if request.matched_at != now:
            # A lookup is too dear for every tick, so it is repeated only when it would matter.
            self.retarget(request, request.targets, now)
            return self._try_place(request, now)
        request.ticket = ticket = booking.book(job, choice, scores, lowest(scores, self._rng))
        self.on_change()
        conversations.run(request.conversation, ticket.target.load, tokens)
        if job.hint:
            self._hinted[job.hint] = ticket.target
            self._hinted.move_to_end(job.hint)
            if len(self._hinted) > _MAX_HINTS:
                self._hinted.popitem(last=False)
        return choice
