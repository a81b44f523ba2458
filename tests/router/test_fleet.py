"""Workers that come and go, and servers with several data-parallel ranks."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
from aiohttp import web

from tests.support.cluster import CHAT, INSTANT, chat, cluster, router_for, sim_workers, text, until
from tests.support.scripted import scripted_worker
from warmroute.fleet.worker import Health


async def test_a_worker_is_added_and_removed_without_a_failed_request(tokenizer):
    async with (
        sim_workers(tokenizer, replace(INSTANT, speed=1), INSTANT) as (old, new),
        router_for([old.url]) as running,
    ):
        async with running.stream(chat(text(500), max_tokens=200)) as response:
            added = await running.admin("POST", "/api/workers", body={"url": new.url + "/v1"})
            assert added.json["name"] == "worker-1"
            await until(lambda: running.workers[1].health is Health.UP)
            removal = asyncio.create_task(running.admin("DELETE", "/api/workers/worker-0?wait"))
            await until(lambda: running.workers[0].draining)
            assert (await running.post(chat("Hi"))).worker == 1
            assert (await response.read()).endswith(b"[DONE]\n\n")
        await removal
        await until(lambda: len(running.scheduler.index) == 0)
        assert [worker.name for worker in running.workers] == ["worker-1"]
        async with running.http.get(f"{running.admin_url}/metrics") as metrics:
            assert 'worker="worker-0"' not in await metrics.text()
        for body in ({"url": "gpu-1"}, {}, []):
            assert (await running.admin("POST", "/api/workers", body=body)).status == 400


async def test_a_worker_that_is_back_gets_its_load_gradually(tokenizer):
    async with cluster(tokenizer) as running:
        await running.sims[0].stop()
        await until(lambda: running.workers[0].health is Health.DOWN)
        await running.sims[0].start()
        for sim in running.sims:
            sim.faults.freeze = True
        await until(lambda: running.workers[0].health is Health.UP)
        burst = [asyncio.create_task(running.post(chat(f"Hi {n}"))) for n in range(100)]
        await until(lambda: sum(worker.in_flight for worker in running.workers) == 100)
        assert 0 < running.workers[0].in_flight < 30
        for sim in running.sims:
            sim.faults.freeze = False
        await asyncio.gather(*burst)


async def test_retries_of_refusals_run_out(tokenizer):
    async with cluster(tokenizer, 3) as running:
        for sim in running.sims:
            sim.faults.status = 503
        results = await asyncio.gather(*(running.post(chat("Hi")) for _ in range(400)))
        async with running.http.get(f"{running.admin_url}/metrics") as metrics:
            (line,) = [
                x for x in (await metrics.text()).splitlines() if x.startswith("warmroute_retries")
            ]
    assert {result.status for result in results} == {503}
    assert 50 < float(line.split()[-1]) < 400


@asynccontextmanager
async def data_parallel(tokenizer, sims):
    """One address for several engines, as vLLM's --data-parallel-size gives."""
    async with aiohttp.ClientSession() as http:

        async def page(sim, path):
            async with http.get(sim.url + path) as response:
                return await response.text()

        async def sources(_):
            pages = [json.loads(await page(sim, "/kv_event_sources"))["0"] for sim in sims]
            return web.json_response(dict(enumerate(pages)))

        async def metrics(_):
            pages = [await page(sim, "/metrics") for sim in sims]
            ranks = [text.replace('engine="0"', f'engine="{n}"') for n, text in enumerate(pages)]
            return web.Response(text="".join(ranks).replace("process_start", "unused"))

        async def generate(request):
            sim = sims[int(request.headers["X-data-parallel-rank"])]
            async with http.post(sim.url + CHAT, json=await request.json()) as response:
                return web.json_response(await response.json())

        routes = {"kv_event_sources": sources, "metrics": metrics, "completions": generate}
        async with scripted_worker(tokenizer, **routes) as (url, _):
            yield url


async def test_each_data_parallel_rank_is_a_target_with_its_own_cache(tokenizer):
    sizes = [replace(INSTANT, capacity_tokens=tokens) for tokens in (64_000, 128_000)]
    async with (
        sim_workers(tokenizer, *sizes) as sims,
        data_parallel(tokenizer, sims) as url,
        router_for([url]) as running,
    ):
        await until(lambda: [w.name for w in running.workers] == ["worker-0.0", "worker-0.1"])
        assert [worker.target.load.capacity for worker in running.workers] == [64_000, 128_000]
        for _ in range(2):
            results = [await running.post(chat(text(1000, seed))) for seed in range(6)]
            await running.settle()
        assert all(result.predicted == result.cached > 900 for result in results)
        assert all(sim.engine.totals.finished for sim in sims)
        await running.admin("POST", "/api/workers/worker-0/drain")
        assert all(worker.draining for worker in running.workers)


async def test_retrieval_and_cancel_reach_the_worker_that_holds_the_response(tokenizer):
    def storing(name):
        async def create(_):
            return web.json_response({"id": f"resp_{name}"})

        async def found(request):
            return web.json_response({"holder": name, "query": request.query_string})

        return scripted_worker(tokenizer, responses=create, cancel=found, **{f"resp_{name}": found})

    async with (
        storing("a") as (first, _),
        storing("b") as (second, _),
        router_for([first, second], policy="round-robin") as running,
    ):
        for _ in range(2):
            await running.post({"input": "Hi"}, "/v1/responses")
        for name in "baab":
            async with running.http.get(
                f"{running.url}/v1/responses/resp_{name}?stream=false"
            ) as got:
                assert await got.json() == {"holder": name, "query": "stream=false"}
            assert (await running.post(b"", f"/v1/responses/resp_{name}/cancel")).json[
                "holder"
            ] == name


async def test_a_long_prompt_goes_only_to_workers_whose_context_holds_it(tokenizer):
    sizes = [replace(INSTANT, max_model_len=tokens) for tokens in (2048, 32_768)]
    async with sim_workers(tokenizer, *sizes) as sims, router_for([s.url for s in sims]) as running:
        bodies = [chat(text(4000, seed)) for seed in range(5)] + [chat("Hi", max_tokens=2500)]
        assert {(await running.post(body)).worker for body in bodies} == {1}
        assert (await running.post(chat(text(40_000)))).status == 400


async def test_a_draining_worker_still_serves_its_stored_responses(tokenizer):
    async with cluster(tokenizer, store_responses=True) as running:
        made = await running.post({"input": "Hi"}, "/v1/responses")
        await running.admin("POST", f"/api/workers/{running.workers[made.worker].id}/drain")
        follow_up = {"input": "More", "previous_response_id": made.json["id"]}
        result = await running.post(follow_up, "/v1/responses")
        assert (result.status, result.worker) == (200, made.worker)
