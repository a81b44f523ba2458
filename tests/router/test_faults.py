"""Clients that leave and workers that fail. `cluster` checks that load returns to zero."""

import asyncio
import resource
import threading
from collections import Counter
from contextlib import suppress

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.clients import official_clients
from tests.support.cluster import CHAT, INSTANT, chat, cluster, router_for, sim_workers, text, until
from tests.support.scripted import DONE, TOKEN, scripted_worker, stream
from warmroute.api import Api
from warmroute.fleet.worker import Health
from warmroute.prompt.encoder import Encoder

ENDLESS = chat("Hi", max_tokens=100_000)


def engines_idle(running):
    return not any(sim.engine.running or sim.engine.waiting for sim in running.sims)


async def warm(running, body):
    """The simulated worker that will be chosen for `body`, and the router's view of it."""
    number = (await running.post(body)).worker
    return running.sims[number], running.workers[number]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_client_that_leaves_before_the_headers_aborts_its_request(tokenizer, streamed):
    async with cluster(tokenizer, 1) as running:
        running.sims[0].faults.freeze = True
        request = asyncio.create_task(running.post(chat(text(300), stream=streamed)))
        await until(lambda: not engines_idle(running))
        request.cancel()
        await until(lambda: engines_idle(running) and running.idle)
        assert running.workers[0].target.cache.assumed_blocks == 0


async def test_a_client_that_leaves_mid_stream_aborts_its_request(tokenizer):
    async with cluster(tokenizer, 1, speed=1) as running:
        async with running.stream(ENDLESS) as response:
            await response.content.readany()
            assert running.workers[0].in_flight == 1
        await until(lambda: engines_idle(running) and running.idle)


@pytest.mark.parametrize("api", list(Api))
async def test_a_stream_that_breaks_raises_in_the_official_client(tokenizer, api):
    async with cluster(tokenizer, 1) as running, official_clients(running.url, "sim") as clients:
        running.sims[0].faults.reset_mid_body = True
        with pytest.raises((openai.APIError, anthropic.APIError), match="broke off"):
            await getattr(clients, api)("Hi", True)


@pytest.mark.parametrize(
    ("fault", "value"), [("reset_mid_body", True), ("status", 500), ("status", 503)]
)
async def test_a_failure_before_the_first_byte_is_retried_elsewhere(tokenizer, fault, value):
    async with cluster(tokenizer) as running:
        sim, worker = await warm(running, chat(text(3000)))
        setattr(sim.faults, fault, value)
        result = await running.post(chat(text(3000)))
        assert result.status == 200
        assert result.headers["x-warmroute-worker"] != worker.name


async def test_a_stream_whose_worker_dies_in_prefill_is_retried_elsewhere(tokenizer):
    async with cluster(tokenizer) as running:
        sim, worker = await warm(running, chat(text(3000)))
        sim.faults.freeze = True

        async def kill():
            await until(lambda: sim.engine.waiting or sim.engine.running)
            await sim.stop()

        killing = asyncio.create_task(kill())
        async with running.stream(chat(text(3000))) as response:
            assert (await response.read()).endswith(b"data: [DONE]\n\n")
            assert response.headers["x-warmroute-worker"] != worker.name
        await killing


async def test_a_request_that_fails_everywhere_is_tried_on_three_workers_only(tokenizer):
    async with cluster(tokenizer, 5) as running:
        for sim in running.sims:
            sim.faults.status = 500
        assert (await running.post(chat("Hi"))).status == 500
        assert sum(r.path == CHAT for sim in running.sims for r in sim.received) == 3


async def test_dead_workers_are_passed_over_before_any_health_check_sees_them(tokenizer):
    async with cluster(tokenizer, 6, {"health_interval": 600, "policy": "round-robin"}) as running:
        for sim in running.sims[:5]:
            await sim.stop()
        assert (await running.post(chat("Hi"))).worker == 5


async def test_with_every_worker_down_the_answer_is_503_until_one_returns(tokenizer):
    async with cluster(tokenizer, 1) as running:
        await running.sims[0].stop()
        result = await running.post(chat("Hi"), "/v1/messages")
        assert (result.status, result.json["error"]["type"]) == (503, "overloaded_error")
        for path, status in [("/ready", 503), ("/health", 200)]:
            async with running.http.get(running.url + path) as response:
                assert response.status == status
        await running.sims[0].start()
        await until(lambda: running.workers[0].health is Health.UP)
        assert (await running.post(chat("Hi"))).status == 200


async def test_a_router_started_before_its_workers_picks_them_up(tokenizer):
    async with sim_workers(tokenizer, INSTANT) as (sim,):
        await sim.stop()
        async with router_for([sim.url]) as running:
            assert (await running.post(chat("Hi"))).status == 503
            await sim.start()
            await until(lambda: running.workers[0].health is Health.UP)
            assert (await running.post(chat("Hi"))).status == 200


@pytest.mark.parametrize("fault", ["freeze", "hang"])
async def test_a_silent_worker_is_ejected_its_requests_move_and_it_returns(tokenizer, fault):
    async with cluster(tokenizer, settings={"stall_timeout": 3}) as running:
        sim, worker = await warm(running, chat(text(3000)))
        setattr(sim.faults, fault, True)
        stuck = asyncio.create_task(running.post(chat(text(3000))))
        await until(lambda: worker.in_flight)
        other = await running.post(chat(text(3000, seed=1)))
        assert other.status == 200 and not stuck.done()
        assert (await stuck).worker == other.worker
        assert worker.health is Health.DOWN
        setattr(sim.faults, fault, False)
        await until(lambda: worker.health is Health.UP)


async def test_the_only_worker_freezing_is_a_timeout(tokenizer):
    async with cluster(tokenizer, 1, {"stall_timeout": 0.5}) as running:
        running.sims[0].faults.freeze = True
        result = await running.post(chat("Hi"))
        assert result.status == 504
        assert "stopped responding" in result.json["error"]["message"]


async def test_a_long_silent_answer_is_not_a_stall(tokenizer):
    settings = {"stall_timeout": 2, "health_interval": 600}
    async with cluster(tokenizer, 1, settings, speed=1, events="off") as running:
        assert (await running.post(chat("Hi", max_tokens=800))).status == 200


async def test_traffic_resumes_after_an_overload(tokenizer):
    async with cluster(tokenizer, 1) as running:
        running.sims[0].faults.hang = True
        spike = [asyncio.create_task(running.post(chat(f"Hi {n}"))) for n in range(200)]
        await until(lambda: running.workers[0].health is Health.SUSPECT)
        for request in spike[:150]:
            request.cancel()
        running.sims[0].faults.hang = False
        assert {result.status for result in await asyncio.gather(*spike[150:])} == {200}
        await until(lambda: running.workers[0].health is Health.UP)
        assert (await running.post(chat("Hi"))).status == 200


async def test_a_stalled_tokenizer_holds_up_neither_probes_nor_requests(tokenizer, monkeypatch):
    release, load = threading.Event(), Encoder.load
    async with sim_workers(tokenizer, INSTANT) as sims:
        monkeypatch.setattr(Encoder, "load", lambda *args: release.wait() and load(*args))
        try:
            async with router_for([sims[0].url]) as running:
                request = asyncio.create_task(running.post(chat(text(30_000))))
                async with running.http.get(f"{running.url}/health") as response:
                    assert response.status == 200
                assert (await request).status == 200
        finally:
            release.set()


async def test_1500_slow_streams_all_finish_while_probes_pass(tokenizer):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10_000), hard))
    async with cluster(tokenizer, speed=1) as running:

        async def read_stream(number):
            async with running.stream(chat(f"Hi {number}", max_tokens=5)) as response:
                return await response.read()

        for sim in running.sims:
            sim.faults.freeze = True
        streams = [asyncio.create_task(read_stream(number)) for number in range(1500)]
        await until(lambda: sum(w.in_flight for w in running.workers) == 1500)
        for path in ("/health", "/ready"):
            async with running.http.get(running.url + path) as response:
                assert response.status == 200
        for sim in running.sims:
            sim.faults.freeze = False
        assert all(body.endswith(b"[DONE]\n\n") for body in await asyncio.gather(*streams))


async def test_workers_that_fail_every_request_leave_the_rotation_until_they_answer(tokenizer):
    async with cluster(tokenizer, 8) as running:
        await running.post(chat("Hi"))
        broken = [sim for sim in running.sims if not sim.engine.totals.finished][:3]
        for sim in broken:
            sim.faults.status = 500
        results = [await running.post(chat(text(300, seed))) for seed in range(60)]
        assert {result.status for result in results} == {200}
        assert sum(r.path == CHAT for sim in broken for r in sim.received) <= 9
        for sim in broken:
            sim.faults.status = None
        await until(lambda: all(worker.health is Health.UP for worker in running.workers))


async def test_an_error_as_a_streams_first_event_is_retried_elsewhere(tokenizer):
    async def crash(request):
        return await stream(request, b'data: {"error": {"message": "dead", "code": 500}}\n\n', DONE)

    async with (
        scripted_worker(tokenizer, completions=crash) as (url, _),
        sim_workers(tokenizer, INSTANT) as (sim,),
        router_for([url, sim.url], policy="round-robin") as running,
        running.stream(chat("Hi")) as response,
    ):
        assert response.headers["x-warmroute-worker"] == "worker-1"
        assert b"dead" not in await response.read()
        assert running.workers[0].failures == 1


async def test_keep_alive_comments_are_passed_on_and_are_no_sign_of_life(tokenizer):
    async def frozen(request):
        response = await stream(request)
        while True:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.05)

    async with (
        scripted_worker(tokenizer, completions=frozen) as (url, _),
        router_for([url], stall_timeout=1) as running,
        running.stream(chat("Hi")) as response,
    ):
        assert await response.content.readline() == b": keep-alive\n"
        assert len(running.workers[0].target.load.queue) == 1
        assert b"stopped responding" in await response.read()


async def test_a_stream_that_ends_early_does_not_pass_for_complete(tokenizer):
    async with (
        scripted_worker(tokenizer, completions=lambda r: stream(r, TOKEN, TOKEN[:9])) as (url, _),
        router_for([url]) as running,
        running.stream(chat("Hi")) as response,
    ):
        assert (await response.read()).startswith(TOKEN + b'data: {"error"')


async def test_a_frozen_engine_is_ejected_although_clients_give_up_first(tokenizer):
    async with cluster(tokenizer, 1, {"stall_timeout": 2}) as running:
        running.sims[0].faults.freeze = True
        for _ in range(100):
            with suppress(TimeoutError):
                await asyncio.wait_for(running.post(chat("Hi")), 0.3)
                break
            await asyncio.sleep(0.15)
        assert running.workers[0].health is Health.DOWN


async def test_failing_discovery_routes_neither_eject_a_worker_nor_empty_its_cache(tokenizer):
    asked = Counter()

    async def flaky(request):
        asked[request.path] += 1
        if asked[request.path] == 1 or asked[request.path] > 3:
            raise web.HTTPServiceUnavailable
        return web.Response(text="process_start_time_seconds 5\n")

    async def answer(_):
        return web.json_response({})

    async def sources(request):
        asked[request.path] += 1
        if asked[request.path] < 4:
            raise web.HTTPServiceUnavailable
        return web.json_response({"0": {"endpoint": f"ipc://{tokenizer}/none"}})

    routes = {"metrics": flaky, "kv_event_sources": sources, "completions": answer}
    async with scripted_worker(tokenizer, **routes) as (url, _), router_for([url]) as running:
        assert (await running.post(chat("Hi"))).status == 200
        await until(lambda: running.workers[0].follower)
        await running.post(chat(text(500)))
        surveys = asked["/metrics"]
        await until(lambda: asked["/metrics"] > surveys + 1)
        assert (await running.post(chat(text(500)))).predicted > 400
