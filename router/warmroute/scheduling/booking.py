"""A ticket's entries in its worker's books, from placement to release, and what it teaches."""

from collections.abc import Sequence

from warmroute.index.pool import sketch
from warmroute.scheduling.load import Write
from warmroute.scheduling.policies import Choice
from warmroute.scheduling.rates import decode_work, prefill_work
from warmroute.scheduling.request import Job, Ticket, Usage
from warmroute.scheduling.transfer import TRIAL_TOKENS, load_limit, load_seconds


def book(job: Job, choice: Choice, scores: Sequence[float], chosen: int) -> Ticket:
    target, match, plan = choice.targets[chosen], choice.matches[chosen], choice.plans[chosen]
    load, now = target.load, choice.now
    queued = load.queue.wait(now) > 0
    seconds = plan.seconds - plan.load_seconds
    to_first_token = target.rates.first_token_seconds(plan.work)
    loading = write = None
    if plan.pool_tokens:
        to_first_token += load.link.backlog(now) + plan.load_seconds
        loading = load.link.add(plan.load_seconds, 0, False, now)
    prefill = load.queue.add(seconds, to_first_token, job.streamed, now)
    if (
        target.pool
        and job.adapter is None
        and (cold := choice.tokens - plan.reused_tokens) > TRIAL_TOKENS
    ):
        writing = load_seconds(target, cold, seconds)
        done_at = now + prefill.expected_wait + writing
        write = Write(match.keys, match.blocks, writing, done_at, certain=not job.streamed)
        load.forget_writes(now)
        load.writes.append(write)
    return Ticket(
        job=job,
        target=target,
        match=match,
        plan=plan,
        choice=choice,
        scores=scores,
        conversation=choice.conversation,
        claim=target.cache.claim(match.keys),
        prefill=prefill,
        load=loading,
        write=write,
        max_load_tokens=load_limit(plan, match, target, now),
        queued=queued,
    )


def mark_first_token(ticket: Ticket, now: float) -> None:
    ticket.first_token_at = now
    ticket.prefill_seconds = ticket.target.load.queue.first_token(ticket.prefill, now)
    if write := ticket.write:
        write.done_at, write.certain = now + write.seconds, True
    _end_prefill(ticket, True, now)


def close(ticket: Ticket, answered: bool, now: float) -> bool:
    """Whether the prompt was computed."""
    if ticket.first_token_at is not None:
        return True
    ticket.target.load.queue.remove(ticket.prefill, now)
    if (write := ticket.write) and not (answered and write.certain):
        write.done_at, write.certain = now, True
    _end_prefill(ticket, answered, now)
    return answered


def _end_prefill(ticket: Ticket, computed: bool, now: float) -> None:
    target = ticket.target
    if ticket.load:
        target.load.link.remove(ticket.load, now)
    if not computed:
        target.cache.retract(ticket.claim)
        return
    target.cache.fulfil(ticket.claim)
    if target.pool and ticket.job.adapter is None:
        target.pool.record(sketch(ticket.match.keys), target.cache.block_size, now)


def learn(ticket: Ticket, usage: Usage, now: float) -> None:
    rates, plan = ticket.target.rates, ticket.plan
    cached = ticket.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
    if plan.pool_tokens and usage.cached_tokens is not None:
        rates.loads.observe_outcome(plan.pool_tokens, cached - ticket.match.host_tokens)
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
