"""`warmroute demo`: the real router and Valkey in front of four simulated workers."""

import asyncio
import json
import shlex
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from warmroute.router import run_router
from warmroute.settings import Settings
from warmroute_bench.comparison import measure, print_comparison
from warmroute_bench.harness.clients import run_clients
from warmroute_bench.traffic import Workload
from warmroute_bench.worker import SimWorker, WorkerConfig, write_tokenizer

WORKERS = 4
# Scaled down from a real node, so that a run takes seconds: together the caches hold all the
# conversations, and no single one does.
CONFIG = WorkerConfig(model="demo", capacity_tokens=200_000)
WORKLOAD = Workload(
    conversations=20,
    turns=8,
    system_tokens=8_000,
    opening_tokens=16_000,
    turn_tokens=800,
    reply_tokens=24,
    start_spread=3.0,
    pause=(0.1, 0.5),
)


async def run_demo(port: int, admin_port: int) -> None:
    async with AsyncExitStack() as stack:
        folder = write_tokenizer(Path(stack.enter_context(tempfile.TemporaryDirectory())))

        async def fresh_workers(stack: AsyncExitStack) -> list[str]:
            started = [SimWorker(folder, CONFIG) for _ in range(WORKERS)]
            return [(await stack.enter_async_context(worker)).url for worker in started]

        # Started first, so that a port in use is reported at once.
        ours = Settings(workers=await fresh_workers(stack), port=port, admin_port=admin_port)
        router = await stack.enter_async_context(run_router(ours))
        print(
            f"{WORKLOAD.conversations} coding agents take {WORKLOAD.turns} turns each on "
            f"{WORKERS} simulated GPU workers, first under round-robin, then under warmroute.\n"
            "This takes about half a minute.\n",
            flush=True,
        )
        async with AsyncExitStack() as baseline:
            workers = await fresh_workers(baseline)
            plain = Settings(workers=workers, port=0, admin_port=0, policy="round-robin")
            url = (await baseline.enter_async_context(run_router(plain))).url
            results = {"round-robin": await measure("round-robin", url, CONFIG.model, WORKLOAD)}
        results["warmroute"] = await measure("warmroute", router.url, CONFIG.model, WORKLOAD)
        print_comparison(f"Simulated workers ({CONFIG.profile.name}), real router", results)
        print(_invitation(router.url, router.admin_url), flush=True)
        await run_clients(router.url, CONFIG.model)
        await asyncio.Event().wait()


def _invitation(url: str, admin_url: str) -> str:
    body = {"model": CONFIG.model, "messages": [{"role": "user", "content": "Hello"}]}
    return (
        "\nThe router is still serving. Try:\n\n"
        f"  curl -i {url}/v1/chat/completions -H 'content-type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}\n\n"
        "A careful and a careless client are now at work. The dashboard shows each cache break,\n"
        f"its cause and its cost:\n\n  {admin_url}/\n\nPress Ctrl-C to stop."
    )
