"""One case: the contenders take turns at the same requests, round after round."""

import asyncio
import gc
import time
from dataclasses import dataclass, field
from statistics import mean, median

import numpy as np

from warmroute_bench.overhead import usage
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.client import Failed
from warmroute_bench.overhead.contenders import Contender, hit_share
from warmroute_bench.overhead.results import OURS, Figures, Result
from warmroute_bench.overhead.turns import Turn, Writer

MB = 1e6


@dataclass(slots=True)
class _Tally:
    cpu_seconds: list[float] = field(default_factory=list)  # For each request, by round.
    rates: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    hit_shares: list[float] = field(default_factory=list)
    problems: set[str] = field(default_factory=set)
    failed: bool = False


async def measure(
    case: Case, contenders: list[Contender], writer: Writer, rounds: int, scale: float
) -> Result:
    tallies = {contender: _Tally() for contender in contenders}
    sizes: list[tuple[int, int]] = []
    for contender in contenders:
        for worker in contender.workers:
            worker.clear()
    for number in range(rounds):
        # In a thread, so that the workers go on answering the routers' health checks.
        first, turns = await asyncio.to_thread(_prepare, case, contenders, writer, number, scale)
        sizes += [(len(turn.body), turn.job.prompt_tokens) for turn in turns]
        # Whoever goes first changes, so that none always follows the same one.
        shift = number % len(contenders)
        for contender in contenders[shift:] + contenders[:shift]:
            if not (tally := tallies[contender]).failed:
                try:
                    await _round(case, contender, first, turns, tally)
                except Failed as error:
                    tally.failed = True
                    tally.problems.add(str(error))
    direct = tallies[contenders[0]]
    figures = {c.name: _figures(case, c, tally, direct) for c, tally in tallies.items()}
    ours = figures.get(OURS, Figures()).cpu_ms
    ratios = {
        name: round(ours / theirs.cpu_ms, 3)
        for name, theirs in figures.items()
        if ours and theirs.cpu_ms and name != OURS
    }
    size, tokens = (round(mean(column)) for column in zip(*sizes, strict=True))
    return Result(
        case.kind, case.api, case.size_kb, case.template_name, size, tokens, figures, ratios
    )


def _prepare(
    case: Case, contenders: list[Contender], writer: Writer, number: int, scale: float
) -> tuple[list[Turn], list[Turn]]:
    first, turns = writer.round(case, number, scale)
    if any(contender.renders(case) for contender in contenders):
        for turn in turns:
            turn.render()
    return first, turns


async def _round(
    case: Case, contender: Contender, first: list[Turn], turns: list[Turn], tally: _Tally
) -> None:
    await contender.play(first, case.concurrency if case.chunks == 1 else 1)
    _, before = await contender.settle()
    # A collection in this process would count as a router's latency.
    gc.disable()
    try:
        cpu, started = contender.cpu_seconds(), time.perf_counter()
        flights = await contender.play(turns, case.concurrency)
        tally.rates.append(len(turns) / (time.perf_counter() - started))
    finally:
        gc.enable()
    stopped, after = await contender.settle()
    tally.cpu_seconds.append((stopped - cpu) / len(turns))
    tally.problems.update(contender.problems(case, flights, after - before))
    tally.latencies += [flight.first_byte_seconds for flight in flights]
    tally.hit_shares.append(hit_share(flights))


def _figures(case: Case, contender: Contender, tally: _Tally, direct: _Tally) -> Figures:
    figures = Figures(caveat=contender.caveat(case), problems=sorted(tally.problems))
    if tally.failed or direct.failed:
        return figures
    figures.requests = len(tally.latencies)
    if case.concurrency == 1:
        times = np.percentile(tally.latencies, (50, 99))
        if tally is not direct:
            times -= np.percentile(direct.latencies, (50, 99))
        figures.p50_ms, figures.p99_ms = (round(float(one) * 1e3, 3) for one in times)
    if case.kind is Kind.LOAD:
        figures.requests_per_second = round(median(tally.rates))
    if tally is direct:
        return figures
    cpu = median(tally.cpu_seconds)
    figures.cpu_ms = round(cpu * 1e3, 4)
    figures.cpu_ms_rounds = [round(one * 1e3, 4) for one in tally.cpu_seconds]
    figures.rss_mb = round(usage.resident_bytes(contender.running.pids) / MB, 1)
    if case.chunks > 1:
        figures.chunk_cpu_us = round(cpu / case.chunks * 1e6, 2)
    if case.kind is Kind.LOAD:
        figures.requests_per_core_second = round(1 / cpu)
    if case.repeats_history and case.chunks == 1:
        figures.hit_share = round(mean(tally.hit_shares), 3)
    return figures
