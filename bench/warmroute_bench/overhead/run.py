"""A whole run: fresh routers for each model, and then that model's cases."""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from warmroute.prompt.encoder import Encoder
from warmroute.prompt.errors import TokenizerError
from warmroute.settings import SettingsError
from warmroute_bench.overhead import usage
from warmroute_bench.overhead.cases import Case, Kind
from warmroute_bench.overhead.contenders import PEERS, Contender, Warmroute
from warmroute_bench.overhead.measure import MB, measure
from warmroute_bench.overhead.model import find_tokenizer, write_model
from warmroute_bench.overhead.results import OURS, Idle, Run
from warmroute_bench.overhead.turns import Writer

REQUEST_SECONDS = 60
# Long enough to hold one of warmroute's polls of its workers, and for ZMQ to connect.
IDLE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Lineup:
    ours: bool
    wrap: list[str]
    peers: dict[str, Path]

    def contenders(self, http: aiohttp.ClientSession) -> list[Contender]:
        """The direct connection comes first."""
        return [
            Contender(http),
            *([Warmroute(http, self.wrap)] if self.ours else []),
            *(PEERS[name](http, program) for name, program in self.peers.items()),
        ]


async def run_cases(run: Run, cases: list[Case], lineup: Lineup, scale: float) -> None:
    """Adds to `run` as it goes, so that an interrupted one keeps what it has."""
    tokenizer = find_tokenizer(run.tokenizer)
    groups = defaultdict(list)
    for case in cases:
        groups[case.template, case.kind is Kind.FALLBACK].append(case)
    for (template, renders_in_code), group in groups.items():
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            model = write_model(scratch / "model", tokenizer, template)
            try:
                writer = Writer(Encoder.load(str(model)), run.seed)
            except TokenizerError as error:
                raise SettingsError(str(error)) from error
            http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS))
            contenders = lineup.contenders(await stack.enter_async_context(http))
            idle = await _start(stack, contenders, model, renders_in_code)
            run.idle = run.idle or idle
            for case in group:
                print(f"[{len(run.results) + 1}/{len(cases)}] {case}", file=sys.stderr)
                run.results.append(await measure(case, contenders, writer, run.rounds, scale))


async def _start(
    stack: AsyncExitStack, contenders: list[Contender], model: Path, renders_in_code: bool
) -> dict[str, Idle]:
    seconds = {}
    for contender in contenders:
        started = time.perf_counter()
        await contender.start(stack, model, renders_in_code)
        seconds[contender] = time.perf_counter() - started
        if contender.name == OURS:
            print(f"{OURS} has the process id {contender.running.pids[0]}", file=sys.stderr)
    before = {router: router.cpu_seconds() for router in contenders[1:]}
    await asyncio.sleep(IDLE_SECONDS)
    return {
        router.name: Idle(
            round(seconds[router], 2),
            round(usage.resident_bytes(router.running.pids) / MB, 1),
            round((router.cpu_seconds() - cpu) / IDLE_SECONDS * 1e3, 2),
        )
        for router, cpu in before.items()
    }
