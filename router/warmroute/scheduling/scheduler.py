"""Places requests and keeps the books. The server and the simulator both run this."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from warmroute.index.cache import Claim
from warmroute.index.view import Index
from warmroute.prompt.prompt import Prompt
from warmroute.scheduling.conversations import Conversation, Conversations
from warmroute.scheduling.cost import TimeCost
from warmroute.scheduling.load import Load, Prefill
from warmroute.scheduling.policies import (
    Choice,
    LeastRequests,
    Policy,
    RoundRobin,
    Target,
    lowest,
)
from warmroute.scheduling.rates import ModelRates, Rates, decode_work, prefill_work

POLICIES: dict[str, Callable[[], Policy]] = {
    "warmroute": TimeCost,
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
}


@dataclass(frozen=True, slots=True)
class Job:
    model: str
    prompt: Prompt
    adapter: str | None = None
    salt: str | None = None
    # Equal for all turns of a conversation, and 0 if unknown. Only ever a hint.
    opening: int = 0
    streamed: bool = True


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int


@dataclass(slots=True, eq=False)
class Ticket:
    """A placed request. It must be released exactly once."""

    job: Job
    target: Target
    cached_tokens: int
    scores: Sequence[float]
    conversation: Conversation
    keys: Sequence[int]
    claim: Claim
    prefill: Prefill
    queued: bool
    first_token_at: float | None = None
    prefill_seconds: float = 0.0


class Scheduler:
    def __init__(self, policy: Policy, rng: Random) -> None:
        self.index = Index()
        self._policy = policy
        self._rng = rng
        self._rates: defaultdict[str, ModelRates] = defaultdict(ModelRates)
        self._conversations: defaultdict[str, Conversations] = defaultdict(Conversations)

    def add_target(self, name: str) -> Target:
        """A worker of which nothing is known yet. `reset_target` makes it usable."""
        return Target(name, self.index.add_worker(), Rates(ModelRates()), Load())

    def reset_target(
        self, target: Target, model: str, block_size: int, capacity: int, caching: bool = True
    ) -> None:
        """A new engine runs at the target's address, with room for `capacity` tokens."""
        target.cache.reset(model, block_size, capacity if caching else 0)
        target.rates = Rates(self._rates[model])
        target.load.capacity = capacity

    def place(self, job: Job, targets: Sequence[Target], now: float) -> Ticket:
        tokens = job.prompt.token_count
        matches = self.index.lookup(job.prompt, job.adapter, job.salt, [t.cache for t in targets])
        conversations = self._conversations[job.model]
        keys = matches[0].keys
        conversation = conversations.wake(keys, targets[0].cache.block_size, job.opening, now)
        scores = self._policy.scores(
            Choice(tokens, conversation, conversations.return_rate, targets, matches, now)
        )
        chosen = lowest(scores, self._rng)
        target, match = targets[chosen], matches[chosen]

        conversations.run(conversation, target.load, tokens)
        work = prefill_work(tokens, match.cached_tokens)
        queued = target.load.queue.wait(now) > 0
        prefill = target.load.queue.add(
            work * target.rates.prefill.scale,
            target.rates.first_token_seconds(work),
            job.streamed,
            now,
        )
        claim = target.cache.claim(match.keys, match.blocks)
        return Ticket(
            job, target, match.cached_tokens, scores, conversation, keys, claim, prefill, queued
        )

    def first_token(self, ticket: Ticket, now: float) -> None:
        """A stream has begun, so its prompt is computed."""
        ticket.first_token_at = now
        ticket.prefill_seconds = ticket.target.load.queue.first_token(ticket.prefill, now)
        ticket.target.cache.fulfil(ticket.claim)

    def release(self, ticket: Ticket, answered: bool, usage: Usage | None, now: float) -> None:
        target, job = ticket.target, ticket.job
        if usage:
            self._learn(ticket, usage, now)
        conversations = self._conversations[job.model]
        conversations.stop(ticket.conversation)
        if ticket.first_token_at is None:
            target.load.queue.remove(ticket.prefill, now)
            if not answered:
                target.cache.retract(ticket.claim)
                conversations.end(ticket.conversation)
                return
            target.cache.fulfil(ticket.claim)
        conversations.rest(ticket.conversation, ticket.keys, job.opening, now)

    def _learn(self, ticket: Ticket, usage: Usage, now: float) -> None:
        rates = ticket.target.rates
        cached = ticket.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
        prefill = prefill_work(usage.prompt_tokens, min(cached, usage.prompt_tokens))
        # The first output token comes with the prefill.
        decode = decode_work(max(usage.output_tokens - 1, 0), ticket.target.load.tokens)
        rates.observe_output(usage.output_tokens)
        if ticket.first_token_at is not None:
            rates.observe_prefill(prefill, ticket.prefill_seconds)
            if decode:
                rates.decode.observe(decode, now - ticket.first_token_at)
        elif not ticket.queued:
            rates.observe_whole(prefill, decode, now - ticket.prefill.sent)
