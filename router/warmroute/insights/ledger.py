"""From a finished request to its record: the client's part, the fleet's part and the bill."""

import time
from collections.abc import Sequence

from msgspec import Struct

from warmroute.api import Api
from warmroute.fleet.worker import Worker
from warmroute.insights.accounting import Tariff, split
from warmroute.insights.causes import NO_BREAK, Cause, Finding
from warmroute.insights.identity import identify
from warmroute.insights.placement import Home, blame, choice_of
from warmroute.insights.records import About, Turn, rounded
from warmroute.insights.seen import Kept, Seen, Verdict, Visit
from warmroute.proxy.finished import Finished


class Note(Struct):
    """A finished request, with what may have changed by the time that it is looked at."""

    finished: Finished
    engine_started: float | None
    block_size: int
    batch: int
    size: int


def seen_in(note: Note) -> Seen:
    done = note.finished
    call, ticket, reader = done.call, done.ticket, done.worker.reader
    job, prompt = ticket.job, ticket.job.prompt
    assert call.api
    reported = done.usage.prompt_tokens if done.usage else prompt.token_count
    return Seen(
        identify(call.request.headers, job.salt, call.hints, not call.tenant),
        Kept(call.api, call.raw, prompt, call.unedited, note.size),
        (job.model, job.adapter),
        prompt.exact,
        prompt.token_count,
        ticket.match.keys,
        note.block_size,
        job.opening,
        call.chain,
        bool(call.hints.get("previous_response_id")) and call.api is Api.RESPONSES,
        Visit(done.worker.name, note.engine_started, reported, call.arrived, done.ended),
        reader.encoder if reader else None,
    )


class Ledger:
    def __init__(self, workers: Sequence[Worker], tariff: Tariff, policy: str) -> None:
        self._workers = workers
        self._tariff = tariff
        self._policy = policy

    def record(self, note: Note, seen: Seen, verdict: Verdict) -> tuple[About, Turn]:
        done, tariff, identity = note.finished, self._tariff, seen.identity
        ticket, usage, prompt = done.ticket, done.usage, seen.visit.prompt_tokens
        target, block = ticket.target, note.block_size
        reported, output = (usage.cached_tokens, usage.output_tokens) if usage else (None, 0)
        cached = min(ticket.cached_tokens if reported is None else reported, prompt)
        caching = done.worker.metrics.prefix_caching
        finding, lost = self._break(note, seen, verdict, cached) if caching else (NO_BREAK, 0)
        broke = finding is not NO_BREAK
        tiered = target.pool or target.host.confirmed_blocks
        tokens = split(
            prompt,
            cached,
            max(cached - ticket.match.cached_tokens, 0) if tiered else 0,
            verdict.previous.prompt_tokens if broke and verdict.previous else 0,
            prompt // block * block if caching else 0,
        )
        saved = unshared = 0
        if verdict.shared_unedited is not None:
            saved = max(min(cached, verdict.shared or 0) - verdict.shared_unedited, 0)
        if verdict.shareable and caching:
            unshared = max(verdict.shareable // block * block - cached, 0)
        scale = target.rates.prefill.scale
        energy = tariff.prefill_wh(cached, prompt, scale)
        energy += tariff.decode_wh(output, prompt, note.batch, target.rates.decode.scale)
        wasted = tariff.prefill_wh(cached, cached + tokens.recomputed, scale) if broke else 0.0
        when = rounded(time.time() - (time.monotonic() - done.ended))
        first_token = ticket.first_token_at
        ttft = None if first_token is None else rounded(first_token - done.call.arrived, 10_000)
        changed = verdict.shared if broke and finding is verdict.finding else None
        # By position, since matching twenty keywords is slow.
        turn = Turn(
            when,
            verdict.kind,
            tokens,
            output,
            reported is not None,
            ttft,
            *finding,
            changed,
            lost,
            unshared,
            saved,
            energy,
            wasted,
            *tariff.costs(tokens),
            *choice_of(ticket, self._policy),
        )
        models = done.worker.models
        about = About(
            f"{verdict.conversation:016x}",
            identity.name,
            identity.client,
            # The served name, since the weights' own may be a path on the worker.
            ticket.job.adapter or (models.default if models else ""),
            f"{identity.parent:016x}" if identity.parent else None,
            done.worker.name,
            prompt,
            when,
        )
        return about, turn

    def _break(self, note: Note, seen: Seen, verdict: Verdict, cached: int) -> tuple[Finding, int]:
        """The cause, and how many of the previous turn's tokens it made useless."""
        last, shared, ticket = verdict.previous, verdict.shared, note.finished.ticket
        if last is None:
            return NO_BREAK, 0
        block = note.block_size
        if verdict.finding is not NO_BREAK:
            lost = max(last.prompt_tokens - max(shared or 0, cached), 0)
            harmless = verdict.finding.cause is Cause.UNKNOWN and lost <= 2 * block
            return (NO_BREAK, 0) if harmless else (verdict.finding, lost)
        # vLLM computes the last token again, and speculative decoding one more block.
        expected = min(shared or 0, seen.visit.prompt_tokens - 1) // block * block
        # Of two requests that overlap, neither can count on the other's blocks.
        if expected - cached <= block or last.ended > seen.visit.arrived:
            return NO_BREAK, 0
        worker = next((worker for worker in self._workers if worker.name == last.worker), None)
        offered = zip(ticket.choice.targets, ticket.choice.matches, strict=True)
        home = Home(
            last,
            worker is not None and worker.metrics.started != last.engine_started,
            next((match.host_tokens for t, match in offered if t.name == last.worker), None),
        )
        return blame(home, seen.visit.worker, cached, block), expected - cached
