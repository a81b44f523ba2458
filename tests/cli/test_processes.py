"""`serve --processes`, with real child processes."""

import asyncio
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis
from yarl import URL

from tests.support.cluster import CHAT, INSTANT, chat, sim_workers, text, until
from tests.support.command import ANY_PORTS, read_until, run, started
from tests.support.pool import valkey
from warmroute.processes import keeper, parent
from warmroute.settings import Settings
from warmroute_bench.worker import WorkerConfig

TWO = ("--processes", 2, *ANY_PORTS)
# Each is on a connection of its own. All land on one process once in a billion runs.
ENOUGH = 31
SLOW_STREAM = chat("Hi", max_tokens=400, stream=True)


def children_of(pid):
    listing = subprocess.check_output(["ps", "-Aww", "-o", "ppid=,pid=,command="], text=True)
    rows = [line.split(None, 2) for line in listing.splitlines()]
    return [int(row[1]) for row in rows if row[0] == str(pid) and "processes.child" in row[2]]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Served:
    def __init__(self, url, admin_url, http, process=None):
        self.url, self.admin_url, self.http, self.process = url, admin_url, http, process

    async def ask(self, body=None, key=None):
        headers = {"x-api-key": key} if key else {}
        async with self.http.post(self.url + CHAT, json=body or chat("Hi"), headers=headers) as r:
            return r.status, r.headers.get("x-warmroute-worker")

    async def ask_all(self, **options):
        return {await self.ask(**options) for _ in range(ENOUGH)}

    async def admin(self, method, path, status=200, **options):
        async with self.http.request(method, self.admin_url + path, **options) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def metric(self, name, **labels):
        async with self.http.get(self.admin_url + "/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [s for family in families for s in family.samples if s.name == name]
        assert len({tuple(s.labels.items()) for s in samples}) == len(samples)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def until_metric(self, name, value):
        async with asyncio.timeout(120):
            while await self.metric(name) != value:
                await asyncio.sleep(0.1)


def fresh_connections():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True, limit=0))


@asynccontextmanager
async def serving(*arguments, env=None):
    async with started("serve", *arguments, *TWO, env=env) as process, fresh_connections() as http:
        found = await read_until(process, r"serving on (\S+), admin on (\S+)")
        yield Served(found[1], found[2], http, process)


@asynccontextmanager
async def in_this_process(sims, **settings):
    settings = Settings(
        workers=[s.url for s in sims], processes=2, port=0, admin_port=0, **settings
    )
    async with parent.run_processes(settings) as running, fresh_connections() as http:
        yield Served(running.url, running.admin_url, http)


async def test_the_admin_port_speaks_for_all_processes(tokenizer):
    async with (
        sim_workers(tokenizer, INSTANT, INSTANT) as (sim, extra),
        serving("--worker", sim.url) as served,
    ):
        assert await served.ask_all(body=chat(text(300))) == {(200, "worker-0")}
        assert await served.metric("warmroute_processes") == 2
        assert await served.metric("warmroute_requests_total") == ENOUGH
        assert await served.metric("gen_ai_server_request_duration_seconds_count") == ENOUGH
        assert await served.metric("warmroute_worker_up") == 1
        (worker,) = (await served.admin("GET", "/api/workers"))["workers"]
        assert worker["predictions"] == ENOUGH
        # Both processes know these blocks, and they are there once.
        assert 0 < await served.metric("warmroute_worker_confirmed_blocks") <= 400 / 64
        insights = await served.admin("GET", "/api/insights")
        assert insights["totals"]["turns"] == insights["replica"]["recorded"] == ENOUGH
        assert (await served.admin("GET", "/api/conversations?limit=1"))["conversations"]
        assert len((await served.admin("GET", "/api/tokenizers"))["tokenizers"]) == 1
        async with served.http.get(served.admin_url) as page:
            assert page.content_type == "text/html"

        added = await served.admin("POST", "/api/workers", json={"url": extra.url})
        assert added["name"] == "worker-1"
        await served.until_metric("warmroute_worker_up", 2)
        assert (await served.admin("POST", "/api/workers/worker-0/drain"))["draining"]
        assert await served.ask_all() == {(200, "worker-1")}
        await served.admin("DELETE", "/api/workers/worker-0?wait")
        assert len((await served.admin("GET", "/api/workers"))["workers"]) == 1
        assert await served.metric("warmroute_requests_total") == ENOUGH
        await served.admin("POST", "/api/workers/nobody/drain", 404)
        await served.admin("GET", "/api/workers", 403, headers={"Origin": "http://example.com"})


async def test_tenants_have_one_salt_and_one_limit_and_reload_together(tokenizer, tmp_path):
    config = tmp_path / "router.yaml"
    async with sim_workers(tokenizer, INSTANT) as (sim,):
        base = f"workers: [{sim.url}]\nadmin_token: hush\nmax_concurrent: 1\n"
        config.write_text(base + "api_keys: [old]")
        async with serving("--config", config) as served:
            await served.admin("GET", "/api/workers", 401)
            for _ in range(ENOUGH):
                # The last request may still count for a moment in the other process.
                while (await served.ask(key="old"))[0] == 429:
                    await asyncio.sleep(0.02)
            bodies = [r.body for r in sim.received if r.path == CHAT]
            assert len(bodies) == ENOUGH and len(set(bodies)) == 1 and b"cache_salt" in bodies[0]

            sim.faults.hang = True
            sim.received.clear()

            async def hold():
                while (await served.ask(key="old"))[0] == 429:
                    await asyncio.sleep(0.02)

            held = asyncio.create_task(hold())
            await until(lambda: any(r.path == CHAT for r in sim.received))
            await asyncio.sleep(2)
            assert await served.ask_all(key="old") == {(429, None)}
            sim.faults.hang = False
            await held

            config.write_text(f"workers: [{sim.url}]\nadmin_token: hush")
            served.process.send_signal(signal.SIGHUP)
            await read_until(served.process, "not reloaded: with no keys left")
            config.write_text(f"workers: [{sim.url}]\nadmin_token: hush\napi_keys: [new]")
            served.process.send_signal(signal.SIGHUP)
            await read_until(served.process, " reloaded the")
            async with asyncio.timeout(60):
                while await served.ask_all(key="old") != {(401, None)}:
                    pass
            assert await served.ask_all(key="new") == {(200, "worker-0")}
            listed = await served.admin(
                "GET", "/api/workers", headers={"Authorization": "Bearer hush"}
            )
            assert listed["workers"][0]["predictions"] >= 2 * ENOUGH


async def test_a_dead_process_is_replaced_with_todays_settings_and_counters_do_not_fall(
    tokenizer, tmp_path
):
    config = tmp_path / "router.yaml"
    async with sim_workers(tokenizer, INSTANT, INSTANT) as sims:
        config.write_text(f"workers: [{sims[0].url}]")
        async with serving("--config", config) as served:
            config.write_text(f"workers: [{sims[1].url}]")
            served.process.send_signal(signal.SIGHUP)
            await read_until(served.process, r"(?s)(worker-0 \S+ is removed.*){2}")
            await served.until_metric("warmroute_worker_up", 1)
            assert await served.ask_all() == {(200, "worker-1")}
            assert await served.metric("warmroute_requests_total") == ENOUGH

            os.kill(children_of(served.process.pid)[0], signal.SIGKILL)
            await read_until(served.process, r"process \d ended: Killed.*starting another")
            assert await served.ask_all() == {(200, "worker-1")}
            await served.until_metric("warmroute_processes", 2)
            assert await served.ask_all() == {(200, "worker-1")}
            assert await served.metric("warmroute_requests_total") == 3 * ENOUGH
            assert await served.metric("warmroute_process_restarts_total") == 1


@pytest.mark.parametrize("how", ["parent", "all at once", "parent killed"])
async def test_streams_finish_and_nothing_is_left_behind(tokenizer, how):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            sim_workers(tokenizer, WorkerConfig()) as (sim,),
            serving("--worker", sim.url, env={"TMPDIR": folder}) as served,
        ):
            children = children_of(served.process.pid)
            assert len(children) == 2
            streams = [
                await served.http.post(served.url + CHAT, json=SLOW_STREAM) for _ in range(8)
            ]
            served.process.send_signal(signal.SIGKILL if how == "parent killed" else signal.SIGTERM)
            for child in children if how == "all at once" else ():
                os.kill(child, signal.SIGTERM)
            for stream in streams:
                assert (await stream.read()).endswith(b"data: [DONE]\n\n")
            output = await served.process.stdout.read()
            assert await served.process.wait() == (-signal.SIGKILL if how == "parent killed" else 0)
            assert b"Traceback" not in output and b"ERROR" not in output
            await until(lambda: not any(map(is_running, children)))
            await until(lambda: not any(Path(folder).iterdir()))


async def test_a_second_signal_cuts_the_stop_short(tokenizer):
    async with (
        sim_workers(tokenizer, WorkerConfig()) as (sim,),
        serving("--worker", sim.url, env={"WARMROUTE_SHUTDOWN_TIMEOUT": "3600"}) as served,
        served.http.post(served.url + CHAT, json=chat("Hi", max_tokens=100_000, stream=True)),
    ):
        children = children_of(served.process.pid)
        served.process.terminate()
        await until(lambda: not all(map(is_running, children)))
        with pytest.raises(ConnectionRefusedError):
            for _ in range(1000):
                with suppress(ConnectionResetError):
                    socket.create_connection(("127.0.0.1", URL(served.url).port)).close()
                await asyncio.sleep(0.05)
        served.process.terminate()
        await served.process.wait()
        assert not any(map(is_running, children))


async def test_a_second_router_cannot_slip_onto_the_port(tokenizer):
    async with sim_workers(tokenizer, INSTANT) as sims, in_this_process(sims) as served:
        port = URL(served.url).port
        status, output = await run("serve", "--worker", sims[0].url, *TWO, "--port", port)
    assert status == 2
    assert f"cannot listen on 127.0.0.1:{port} (Address already in use)" in output


async def test_a_setting_that_fails_in_the_children_is_named_once(tmp_path):
    env = {"WARMROUTE_WORKER_CA": str(tmp_path / "nothing.pem")}
    status, output = await run("serve", "--worker", "http://127.0.0.1:1", *TWO, env=env)
    assert status == 2
    assert output.count("cannot use worker_ca") == 1 and "Traceback" not in output


async def test_a_process_that_hangs_is_replaced(tokenizer, monkeypatch):
    async with sim_workers(tokenizer, INSTANT) as sims, in_this_process(sims) as served:
        monkeypatch.setattr(keeper, "_SILENCE_SECONDS", 4)
        frozen = children_of(os.getpid())[0]
        os.kill(frozen, signal.SIGSTOP)
        await until(lambda: not is_running(frozen))
        monkeypatch.undo()
        await served.until_metric("warmroute_processes", 2)
        assert await served.ask_all() == {(200, "worker-0")}


async def test_children_can_accept_from_one_socket_as_on_macos(tokenizer, monkeypatch):
    monkeypatch.setattr(parent, "_SOCKET_EACH", False)
    async with sim_workers(tokenizer, INSTANT) as sims, in_this_process(sims) as served:
        for child in children_of(os.getpid()):
            os.kill(child, signal.SIGSTOP)
            try:
                assert await served.ask() == (200, "worker-0")
            finally:
                os.kill(child, signal.SIGCONT)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", URL(served.url).port))


async def test_an_order_that_cannot_reach_every_process_says_so(tokenizer):
    with valkey() as store:
        async with (
            sim_workers(tokenizer, INSTANT) as sims,
            in_this_process(sims, redis=store.url) as served,
        ):
            with store.frozen():
                refusal = await served.admin("POST", "/api/workers/worker-0/drain", 503)
                assert "once Redis answers" in refusal["error"]
            async with asyncio.timeout(60):
                while not (await served.admin("GET", "/api/workers"))["workers"][0]["draining"]:
                    await asyncio.sleep(0.1)


async def test_processes_meet_again_after_the_embedded_server_dies(tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            sim_workers(tokenizer, INSTANT) as (sim,),
            serving("--worker", sim.url, env={"TMPDIR": folder}) as served,
        ):
            with Redis(unix_socket_path=str(next(Path(folder).glob("*/index.sock")))) as store:
                os.kill(store.info()["process_id"], signal.SIGKILL)
            assert await served.ask_all() == {(200, "worker-0")}
            await served.http.post(served.admin_url + "/api/workers/worker-0/drain")
            async with asyncio.timeout(60):
                while await served.ask_all() != {(503, None)}:
                    await asyncio.sleep(0.1)
