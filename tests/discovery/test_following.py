"""A real router that follows scripted sources, and the system's resolver."""

import asyncio
import socket
from collections import defaultdict
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests.support.certificates import make_certificate
from tests.support.cluster import (
    CHAT,
    INSTANT,
    chat,
    cluster,
    router_for,
    sim_workers,
    text,
    until,
)
from tests.support.command import ANY_PORTS, read_until, run, started
from tests.support.pool import valkey
from tests.support.scripted import scripted_worker
from warmroute.discovery import dns, scout
from warmroute.discovery.source import DiscoveryError, Endpoint, Listing
from warmroute.doctor.report import run_doctor
from warmroute.settings import Settings
from warmroute_bench.worker import WorkerConfig

ONE, OTHER = "dns://one:1", "dns://other:1"


@pytest.fixture
def sources(monkeypatch):
    """By source: its endpoints, or the error that it raises."""
    answers = defaultdict(list)

    async def listings(source):
        while True:
            if isinstance(answer := answers[source.text], Exception):
                raise answer
            yield Listing(answer, 0)
            await asyncio.sleep(0.01)

    monkeypatch.setitem(scout._LISTINGS, "dns", listings)
    return answers


def serving(router):
    return sorted(w.name for w in router.workers if w.problem is None and not w.draining)


async def answerer(router, body=None):
    result = await router.post(body or chat("Hi"))
    assert result.status == 200
    return result.headers["x-warmroute-worker"]


async def readiness(router):
    async with router.http.get(router.url + "/ready") as response:
        return response.status, (await response.json())["status"]


async def test_a_router_is_ready_with_no_workers_but_not_with_unreachable_ones(tokenizer, sources):
    sources[ONE] = DiscoveryError("forbidden")
    async with sim_workers(tokenizer, INSTANT) as (sim,), router_for([], discover=[ONE]) as router:
        assert await readiness(router) == (503, "still looking for workers")
        (source,) = (await router.admin("GET", "/api/workers")).json["discovery"]
        assert source == {"source": ONE, "workers": 0, "problem": "forbidden"}
        sources[ONE] = [Endpoint("http://127.0.0.1:1", "unreachable")]
        await until(lambda: router.workers)
        assert await readiness(router) == (503, "no worker is up")
        sources[ONE] = []
        await until(lambda: not router.workers)
        assert await readiness(router) == (200, "ready")
        refused = await router.post(chat("Hi"))
        assert refused.status == 503 and "Retry-After" in refused.headers
        sources[ONE] = [Endpoint(sim.url, "pod")]
        await until(lambda: serving(router))
        await sim.stop()
        await until(lambda: not serving(router))
        assert await readiness(router) == (200, "ready")


async def test_a_pod_that_is_not_ready_for_a_while_keeps_its_index(tokenizer, sources):
    async with sim_workers(tokenizer, INSTANT, INSTANT) as (a, b):
        sources[ONE] = [pod := Endpoint(a.url, "pod.a", "1")]
        async with router_for([], discover=[ONE]) as router:
            await until(lambda: serving(router))
            await answerer(router, body := chat(text(1000)))
            sources[ONE] = [pod._replace(ready=False), Endpoint(b.url, "pod.b", "2")]
            await until(lambda: serving(router) == ["pod.b"])
            assert await answerer(router) == "pod.b"
            resumed = await router.admin("POST", "/api/workers/pod.a/resume")
            listed = (await router.admin("GET", "/api/workers")).json["workers"][0]
            assert resumed.json["draining"] and listed["problem"] == "its pod is not ready"
            sources[ONE] = [pod]
            await until(lambda: serving(router) == ["pod.a"])
            assert (await router.post(body)).predicted > 900


async def test_a_new_pod_at_an_old_address_inherits_neither_cache_nor_drain(tokenizer, sources):
    """This worker has no start time and no events, so only discovery can tell of the change."""

    async def answer(_):
        return web.json_response({})

    async with scripted_worker(tokenizer, completions=answer) as (url, _):
        sources[ONE] = [Endpoint(url, "vllm-0", "old")]
        async with router_for([], discover=[ONE]) as router:
            await until(lambda: serving(router))
            await router.post(body := chat(text(1000)))
            assert (await router.post(body)).predicted > 900
            await router.admin("POST", "/api/workers/vllm-0/drain")
            (old,) = router.workers
            old.exchanges.add("a request that has not ended")
            sources[ONE] = [Endpoint(url, "vllm-0", "new")]
            await until(lambda: serving(router) == ["vllm-0"])
            assert len({w.name for w in router.workers}) == len({w.id for w in router.workers}) == 2
            assert (await router.post(body)).predicted == 0
            old.exchanges.clear()
            await until(lambda: old not in router.workers)


async def test_discovery_mixes_with_listed_workers_orders_and_reloads(tokenizer, sources):
    async with sim_workers(tokenizer, *[INSTANT] * 4) as (listed, a, b, added):
        sources[ONE], sources[OTHER] = [Endpoint(a.url, "a", "1")], DiscoveryError("not yet")
        async with router_for([listed.url], discover=[ONE]) as router:
            await router.admin("POST", "/api/workers", body={"url": added.url})
            await until(lambda: serving(router) == ["a", "worker-0", "worker-1"])
            await router.admin("DELETE", "/api/workers/a?wait")
            assert serving(router) == ["worker-0", "worker-1"]
            assert (await router.admin("POST", "/api/workers", body={"url": a.url})).json[
                "name"
            ] == "a"

            router.control.reload(Settings(discover=[OTHER]))
            await until(lambda: serving(router) == ["a", "worker-1"] and len(router.workers) == 2)
            sources[OTHER] = [Endpoint(b.url, "b", "2")]
            await until(lambda: serving(router) == ["b", "worker-1"])
            assert [s["source"] for s in router.control.scouts.describe()] == [OTHER]


async def test_a_replica_that_starts_later_gives_each_worker_the_same_name(tokenizer):
    def names(router):
        return {worker.client.url: worker.name for worker in router.workers if not worker.draining}

    with valkey() as store:
        async with sim_workers(tokenizer, *[INSTANT] * 5) as sims:
            a, b, c, *more = [sim.url for sim in sims]
            async with router_for([a, b], redis=store.url) as first:
                for url in sorted(more, reverse=True):
                    first.control.add(url)
                first.control.reload(Settings(workers=[c, b]))
                assert (names(first)[b], names(first)[c]) == ("worker-1", "worker-4")
                async with router_for([c, b], redis=store.url) as later:
                    await until(lambda: names(later) == names(first))


async def test_dns_is_followed_and_its_failures_change_nothing(tokenizer, monkeypatch):
    answer, calls, resolve = None, [], socket.getaddrinfo

    def scripted(host, *arguments, **options):
        if host != "vllm.test":
            return resolve(host, *arguments, **options)
        calls.append(host)
        if answer:
            raise socket.gaierror(answer, "scripted")
        return resolve("127.0.0.1", None)

    async def polls():
        seen = len(calls)
        await until(lambda: len(calls) > seen + 2)

    monkeypatch.setattr(socket, "getaddrinfo", scripted)
    monkeypatch.setattr(dns, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(dns, "_GRACE_SECONDS", 0)
    async with (
        sim_workers(tokenizer, INSTANT) as (sim,),
        router_for([], discover=[f"dns://vllm.test:{URL(sim.url).port}"]) as router,
    ):
        await until(lambda: serving(router))
        for answer in (socket.EAI_AGAIN, socket.EAI_NONAME):  # noqa: B007
            await polls()
            assert (await answerer(router)).startswith("vllm-")
            async with router.http.get(router.admin_url + "/metrics") as metrics:
                assert (
                    f'up{{source="dns://vllm.test:{URL(sim.url).port}"}} 0' in await metrics.text()
                )
        monkeypatch.setattr(dns, "_NO_NAME_GRACE_SECONDS", 0)
        await until(lambda: not router.workers)


@pytest.mark.parametrize(("name", "trusted"), [("localhost", True), ("other", False)])
async def test_a_found_workers_certificate_must_be_for_the_name(tokenizer, tmp_path, name, trusted):
    """The inner router stands for a worker with a certificate, which names no address."""
    cert, key = make_certificate(tmp_path, f"DNS:{name}")
    async with cluster(tokenizer, 1, {"tls_cert": cert, "tls_key": key}) as inner:
        source = f"dns+https://localhost:{URL(inner.url).port}"
        env = {"WARMROUTE_WORKER_CA": str(cert)}
        async with (
            started("serve", "--discover", source, *ANY_PORTS, env=env) as process,
            aiohttp.ClientSession() as http,
        ):
            output = (found := await read_until(process, r"serving on (\S+),")).string
            if trusted:
                while not (await http.post(found[1] + CHAT, json=chat("Hi"))).ok:
                    await asyncio.sleep(0.1)
            elif "is down" not in output:
                output += (await read_until(process, "is down.*")).string
            assert ("certificate is not valid for 'localhost'" in output) != trusted


async def test_doctor_checks_what_it_finds(tokenizer, sources, capsys):
    async with sim_workers(tokenizer, INSTANT, replace(INSTANT, render=False)) as (good, lacking):
        sources[ONE] = [Endpoint(good.url, "a"), Endpoint("http://127.0.0.1:1", "b", ready=False)]
        assert await run_doctor(Settings(discover=[ONE]))
        output = capsys.readouterr().out
        assert f"a ({good.url})" in output and "b is not ready, so it is not checked" in output
        sources[ONE], sources[OTHER] = [Endpoint(lacking.url, "a")], DiscoveryError("forbidden")
        assert not await run_doctor(Settings(discover=[ONE, OTHER]))
        output = capsys.readouterr().out
        assert "--enable-scale-out" in output and f"{OTHER}\n  failed   forbidden" in output


async def test_serve_stops_without_credentials(tmp_path):
    env = {"KUBECONFIG": str(tmp_path / "absent")}
    status, output = await run("serve", "--discover", "kubernetes://llm/vllm", *ANY_PORTS, env=env)
    assert status == 2 and "kubernetes://llm/vllm: this is not a pod" in output


async def test_a_stopping_router_serves_on_while_it_sends_clients_away(tokenizer):
    env = {"WARMROUTE_SHUTDOWN_DELAY": "3600"}
    async with (
        sim_workers(tokenizer, WorkerConfig()) as (sim,),
        started("serve", "--worker", sim.url, *ANY_PORTS, env=env) as process,
        aiohttp.ClientSession() as http,
    ):
        url = (await read_until(process, r"serving on (\S+),"))[1]
        process.terminate()
        while (await (await http.get(url + "/ready")).json())["status"] != "stopping":
            await asyncio.sleep(0.05)
        for stream in (False, True):
            async with http.post(url + CHAT, json=chat("Hi", stream=stream)) as response:
                assert (response.status, response.headers["Connection"]) == (200, "close")
                await response.read()
        process.terminate()
        assert await process.wait() == 0
