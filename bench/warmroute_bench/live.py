"""`warmroute bench live`: compares policies on the user's own workers."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from warmroute.router import run_router
from warmroute.settings import Settings, SettingsError
from warmroute_bench.comparison import measure
from warmroute_bench.traffic import Summary, Workload


async def compare_policies(runs: Sequence[Settings], workload: Workload) -> dict[str, Summary]:
    results: dict[str, Summary] = {}
    for settings in runs:
        async with run_router(settings) as router:
            for worker in router.fleet.workers:
                if worker.problem:
                    raise SettingsError(f"{worker.client.url}: {worker.problem}")
            model = next(iter(router.fleet.cards()))
            # The same text under a new salt finds every cache cold, with no need to reset them.
            cold = replace(workload, cache_salt=secrets.token_hex(8))
            results[settings.policy] = await measure(settings.policy, router.url, model, cold)
    return results
