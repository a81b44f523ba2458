"""Times a conversation's turn on a second real CPU worker: loaded from the pool, and recomputed."""

import asyncio
import time
from statistics import median

from tests.support.cluster import chat, router_for, text, until
from tests.support.pool import MIB, pool_flags, valkey
from tests.support.vllm import SERVED, vllm_workers

TOKENS = 3000
RUNS = 3


async def first_token_seconds(router, body):
    start = time.perf_counter()
    async with router.stream(body) as response:
        await response.content.readany()
        seconds = time.perf_counter() - start
        await response.read()
    return seconds


async def measure(urls):
    recomputed, loaded = [], []
    async with router_for(urls) as router:
        await until(lambda: all(worker.target.pool for worker in router.workers))
        for run in range(RUNS):
            # Under a salt of its own the same turn finds nothing, in any tier.
            turn = chat(text(TOKENS, run), "Noted.", "Go on.", model=SERVED)
            for worker in router.workers:
                worker.draining = worker.name == "worker-1"
            await router.post(chat(text(TOKENS, run), model=SERVED), "/v1/cache/warm")
            for worker in router.workers:
                worker.draining = not worker.draining
            loaded.append(await first_token_seconds(router, turn))
            recomputed.append(await first_token_seconds(router, turn | {"cache_salt": "cold"}))
            print(f"loaded {loaded[-1]:.2f} s, recomputed {recomputed[-1]:.2f} s", flush=True)
    print(f"Median first token is {median(recomputed) / median(loaded):.1f}x sooner (measured).")


def main():
    with (
        valkey(2048 * MIB) as store,
        vllm_workers(2, *pool_flags(store.url, cpu_bytes=384 * MIB)) as workers,
    ):
        asyncio.run(measure([worker.url for worker in workers]))


if __name__ == "__main__":
    main()
