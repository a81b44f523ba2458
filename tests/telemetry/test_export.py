import asyncio
import socket

import aiohttp
import pytest

from tests.support.cluster import CHAT, INSTANT, chat, cluster, sim_workers
from tests.support.command import ANY_PORTS, read_until, started
from warmroute.settings import SettingsError
from warmroute.telemetry import otlp
from warmroute.telemetry.endpoints import endpoint

BASE = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://base/"}
OWN = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://own/spans"}


@pytest.mark.parametrize(
    ("setting", "environ", "traces", "metrics"),
    [
        (None, {}, None, None),
        (None, {"OTEL_EXPORTER_OTLP_HEADERS": "a=b"}, None, None),
        (None, BASE, "http://base/v1/traces", "http://base/v1/metrics"),
        (None, OWN, "http://own/spans", None),
        ("https://set/", BASE | OWN, "https://set/v1/traces", "https://set/v1/metrics"),
        ("http://set", {"OTEL_METRICS_EXPORTER": "none"}, "http://set/v1/traces", None),
        ("http://set", {"OTEL_SDK_DISABLED": "true"}, None, None),
        (None, BASE | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, None, None),
    ],
)
def test_where_signals_go(setting, environ, traces, metrics):
    assert endpoint("traces", setting, environ) == traces
    assert endpoint("metrics", setting, environ) == metrics


def test_an_endpoint_without_a_scheme_is_refused():
    with pytest.raises(SettingsError, match="otlp_endpoint must be an http or https URL"):
        endpoint("traces", "collector:4318", {})


async def test_the_last_spans_and_metrics_leave_at_shutdown(tokenizer, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "900000")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "900000")
    monkeypatch.setattr(otlp, "FLUSH_SECONDS", 60)
    async with cluster(tokenizer, 1) as running:
        await running.post(chat("Hi"))
        assert not receiver.bodies
    assert len(receiver.spans) == 2 and "warmroute_requests" in receiver.metrics
    assert receiver.resource["service.name"] == "edge"


@pytest.mark.parametrize("listens", [True, False], ids=["silent", "dead"])
async def test_neither_requests_nor_shutdown_wait_for_a_collector(tokenizer, listens):
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if listens:
            collector.listen()
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
            # Whatever waited for an export would outlast the test.
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
        }
        async with (
            sim_workers(tokenizer, INSTANT) as (sim,),
            started("serve", "--worker", sim.url, *ANY_PORTS, env=env) as process,
            aiohttp.ClientSession() as http,
        ):
            url = (await read_until(process, r"serving on (\S+),"))[1]
            for _ in range(20):
                async with http.post(url + CHAT, json=chat("Hi")) as response:
                    assert response.status == 200
            process.terminate()
            # Below the 30 s for which the SDK waits by itself.
            output, _ = await asyncio.wait_for(process.communicate(), 25)
    assert process.returncode == 0
    assert output.count(b"\n") < 10, output
