import json
import signal
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest

from tests.support.cluster import CHAT, INSTANT, chat, sim_workers, until
from tests.support.command import ANY_PORTS, read_until, run, started
from warmroute_bench.worker import WorkerConfig

SERVING = r"serving on (\S+),"


async def test_sigterm_lets_a_stream_finish(tokenizer):
    async with (
        sim_workers(tokenizer, WorkerConfig()) as (sim,),
        started("serve", "--worker", sim.url, *ANY_PORTS) as process,
        aiohttp.ClientSession() as http,
    ):
        url = (await read_until(process, SERVING))[1]
        async with http.post(url + CHAT, json=chat("Hi", max_tokens=300, stream=True)) as response:
            process.terminate()
            assert (await response.read()).endswith(b"data: [DONE]\n\n")
        assert await process.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_the_embedded_server_ends_with_the_router(tokenizer, number):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as client:
        async with (
            sim_workers(tokenizer, INSTANT) as (sim,),
            started("serve", "--worker", sim.url, *ANY_PORTS, env={"TMPDIR": folder}) as process,
        ):
            await read_until(process, SERVING)
            client.connect(str(next(Path(folder).glob("*/index.sock"))))
            process.send_signal(number)
            await until(lambda: not any(Path(folder).iterdir()))
            assert client.recv(1) == b""


async def test_a_port_in_use_is_named(tokenizer):
    async with sim_workers(tokenizer, INSTANT) as (sim,):
        port = sim.url.rpartition(":")[2]
        status, output = await run("serve", "--worker", sim.url, "--port", port, "--admin-port", 0)
    assert status == 2
    assert f"cannot listen on 127.0.0.1:{port} (Address already in use)" in output
    assert "Traceback" not in output


async def test_a_wrong_variable_is_named():
    status, output = await run("serve", env={"WARMROUTE_WORKERS": "gpu-1"})
    assert status == 2
    assert output.startswith("warmroute: WARMROUTE_WORKERS: 'gpu-1' is not a URL")


async def test_bench_live_starts_each_policy_cold(tokenizer, tmp_path):
    trace = tmp_path / "trace.jsonl"
    line = {"input_length": 1024, "output_length": 1, "hash_ids": [0, 1]}
    trace.write_text("\n".join(json.dumps(line | {"timestamp": time}) for time in (0, 300)))
    async with sim_workers(tokenizer, replace(INSTANT, api_key="key")) as (sim,):
        flags = "--worker", sim.url, "--trace", trace, "--json"
        status, output = await run("bench", "live", *flags, env={"WARMROUTE_WORKER_API_KEY": "key"})
    assert status == 0, output
    results = json.loads(output[output.index("{\n") :])["results"]
    assert [result["policy"] for result in results] == ["warmroute", "round-robin"]
    for result in results:
        assert (result["turns_completed"], result["balance"]) == (2, 1)
        assert result["recomputed_share"] == pytest.approx(0.5, abs=0.04)


async def test_sighup_reloads_workers_and_keys_and_survives_a_bad_file(tokenizer, tmp_path):
    config = tmp_path / "router.yaml"
    async with sim_workers(tokenizer, INSTANT, INSTANT) as sims, aiohttp.ClientSession() as http:
        config.write_text(f"workers: [{sims[0].url}]\napi_keys: [old]")
        async with started("serve", "--config", config, *ANY_PORTS) as process:
            url = (await read_until(process, SERVING))[1]

            async def ask(key):
                async with http.post(url + CHAT, json=chat("Hi"), headers={"x-api-key": key}) as r:
                    return r.status, r.headers.get("x-warmroute-worker")

            for content in ("workers: [", f"workers: [{sims[0].url}]"):
                config.write_text(content)
                process.send_signal(signal.SIGHUP)
                await read_until(process, "not reloaded")
                assert await ask("old") == (200, "worker-0")
            config.write_text(f"workers: [{sims[1].url}]\napi_keys: [new]")
            process.send_signal(signal.SIGHUP)
            await read_until(process, r"worker-1 .* is up")
            assert (await ask("old"), await ask("new")) == ((401, None), (200, "worker-1"))


@pytest.mark.parametrize("host", ["a..b", "192.0.2.1"])
async def test_a_host_that_cannot_be_bound_is_named(host):
    status, output = await run(
        "serve", "--worker", "http://127.0.0.1:1", *ANY_PORTS, "--host", host
    )
    assert status == 2 and f"cannot listen on {host}:0 (" in output
