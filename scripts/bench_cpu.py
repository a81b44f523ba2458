"""Starts two real vLLM workers on the CPU and compares warmroute with round-robin on them.

Ten conversations end at about 1,450 tokens each, and each worker's cache holds five and a half.
One request is in flight at a time, so the time to first token has no queueing in it.
"""

import argparse
import secrets
from dataclasses import replace

from tests.support.vllm import SERVED, vllm_workers
from warmroute.process import run_until_signal
from warmroute_bench.comparison import measure, print_comparison
from warmroute_bench.live.router import own_router
from warmroute_bench.traffic import Workload

WORKLOAD = Workload(
    conversations=10,
    turns=5,
    system_tokens=0,
    opening_tokens=1200,
    turn_tokens=40,
    reply_tokens=8,
    concurrency=1,
    tools=False,
)


async def compare(workers: list[str], workload: Workload) -> None:
    results = {}
    for policy in ("round-robin", "warmroute"):
        async with own_router(workers, policy) as url:
            cold = replace(workload, cache_salt=secrets.token_hex(8))
            results[policy] = await measure(policy, url, SERVED, cold)
    print_comparison("Measured on two vLLM workers on the CPU", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    workload = replace(WORKLOAD, seed=parser.parse_args().seed)
    with vllm_workers(2, blocks=250, block_size=32) as workers:
        run_until_signal(compare([worker.url for worker in workers], workload))


if __name__ == "__main__":
    main()
