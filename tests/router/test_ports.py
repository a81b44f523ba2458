"""TLS, and the limits on connections and requests."""

import asyncio
import ssl

import pytest

from tests.support.certificates import make_certificate
from tests.support.cluster import CHAT, chat, cluster, router_for, until
from tests.support.scripted import TOKEN, scripted_worker, stream
from warmroute.settings import SettingsError


async def test_tls_on_both_sides(tokenizer, tmp_path):
    """The inner router stands for a worker with a certificate."""
    cert, key = make_certificate(tmp_path)
    tls = {"tls_cert": cert, "tls_key": key}
    trusting = ssl.create_default_context(cafile=cert)
    async with cluster(tokenizer, 1, tls) as inner:
        assert inner.url.startswith("https://")
        async with (
            router_for([inner.url], worker_ca=cert, **tls) as outer,
            outer.http.post(outer.url + CHAT, json=chat("Hi"), ssl=trusting) as response,
        ):
            assert response.status == 200
        async with router_for([inner.url]) as distrustful:
            assert "certificate verify failed" in distrustful.workers[0].problem


async def test_a_missing_certificate_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot use tls_cert .*nothing\.pem"):
        async with router_for(["http://127.0.0.1:1"], tls_cert=tmp_path / "nothing.pem"):
            pass


async def test_requests_past_the_limit_are_refused_and_probes_are_not(tokenizer):
    async with cluster(tokenizer, 1, {"max_requests": 2}) as running:
        running.sims[0].faults.freeze = True
        held = [asyncio.create_task(running.post(chat("Hi"))) for _ in range(2)]
        await until(lambda: running.workers[0].in_flight == 2)
        refused = await running.post(chat("Hi"))
        assert refused.status == 503 and "max_requests" in refused.json["error"]["message"]
        async with running.http.get(f"{running.url}/health") as response:
            assert response.status == 200
        running.sims[0].faults.freeze = False
        await asyncio.gather(*held)


async def test_connections_past_the_limit_are_refused_by_name(tokenizer):
    async with cluster(tokenizer, 1, {"max_connections": 1}) as running:
        assert (await running.post(chat("Hi"))).status == 200
        reader, writer = await asyncio.open_connection("127.0.0.1", running.url.rpartition(":")[2])
        assert b"(max_connections)" in await reader.read()
        writer.close()


async def test_a_header_that_is_too_long_is_not_logged(tokenizer, caplog):
    async with cluster(tokenizer, 1) as running:
        for size, status in [(20_000, 200), (70_000, 400)]:
            headers = {"Authorization": "Bearer secret" + "x" * size}
            async with running.http.get(f"{running.url}/v1/models", headers=headers) as response:
                assert response.status == status
    assert "secret" not in caplog.text


async def test_a_slow_reader_stops_the_worker_instead_of_filling_memory(tokenizer):
    sent = []

    async def endless(request):
        response = await stream(request)
        while True:
            await response.write(TOKEN * 1000)
            sent.append(len(TOKEN) * 1000)
            await asyncio.sleep(0)

    async def stopped():
        before = len(sent)
        await asyncio.sleep(0.5)
        return len(sent) == before

    async with (
        scripted_worker(tokenizer, completions=endless) as (url, _),
        router_for([url]) as running,
        running.stream(chat("Hi")),
    ):
        while not await stopped():
            # All that the sockets of two connections can buffer is less than this.
            assert sum(sent) < 64_000_000
