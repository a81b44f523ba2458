"""The router in front of one real vLLM server with two data-parallel ranks."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import chat, router_for, text, until
from tests.support.vllm import SERVED, vllm_worker
from warmroute.doctor.report import run_doctor
from warmroute.settings import Settings

BLOCK, BLOCKS = 32, 40
RANKS = ["worker-0.0", "worker-0.1"]


@pytest.fixture(scope="module")
def server():
    # vLLM gives each rank the next TCP port, and refuses ipc:// with more than one rank.
    options = {"blocks": BLOCKS, "block_size": BLOCK, "events": "connect"}
    # Any value lets the ranks share one NUMA node, and "0" leaves their threads unpinned.
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with vllm_worker("--data-parallel-size=2", env=env, **options) as worker:
        yield worker


@pytest.fixture
async def router(server):
    async with router_for([server.url], health_interval=0.5) as running:
        await until(lambda: [worker.name for worker in running.workers] == RANKS)
        await until(lambda: all(w.problem is None and w.reader.encoder for w in running.workers))
        yield running


async def ask(router, seed, **headers):
    result = await router.post(chat(text(150, seed), model=SERVED), headers=headers)
    assert result.status == 200
    await router.settle()
    return result.headers["x-warmroute-worker"], result.predicted, result.cached


async def finished(router, server):
    """Each engine's count of requests, by vLLM's own account."""
    async with router.http.get(f"{server.url}/metrics") as response:
        families = list(text_string_to_metric_families(await response.text()))
    counts = dict.fromkeys(RANKS, 0)
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "vllm:request_success_total":
            counts[f"worker-0.{sample.labels['engine']}"] += sample.value
    return counts


@pytest.mark.parametrize("rank", [0, 1])
async def test_each_rank_has_its_own_cache_and_gets_its_prompts_back(router, server, rank):
    home, other, seed = RANKS[rank], RANKS[1 - rank], f"rank {rank}"
    assert [worker.target.load.capacity for worker in router.workers] == [BLOCKS * BLOCK] * 2
    before = await finished(router, server)

    await router.admin("POST", f"/api/workers/{other}/drain")
    assert await ask(router, seed) == (home, 0, 0)
    await router.admin("POST", f"/api/workers/{other}/resume")
    # A client cannot choose the rank.
    for _ in range(3):
        name, predicted, cached = await ask(router, seed, **{"X-data-parallel-rank": str(1 - rank)})
        assert name == home and predicted == cached > 0

    await router.admin("POST", f"/api/workers/{home}/drain")
    assert await ask(router, seed) == (other, 0, 0)
    after = await finished(router, server)
    assert (after[home] - before[home], after[other] - before[other]) == (4, 1)


async def test_doctor_sees_both_ranks(server, capsys):
    assert await run_doctor(Settings(workers=[server.url]))
    assert "2 data-parallel ranks" in capsys.readouterr().out
