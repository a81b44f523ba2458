"""What the router exports, as the OpenTelemetry Collector's own OTLP receiver reads it."""

import re

import pytest

from tests.support.cluster import CHAT, chat, cluster, text
from tests.telemetry.viewer import fields, otel_tui
from warmroute.telemetry import otlp

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
METRICS = {
    "warmroute_requests": {"type": "Sum", "double": "3.000000", "worker": "worker-0"},
    "warmroute_worker_up": {"type": "Gauge", "double": "1.000000", "worker": "worker-0"},
    "gen_ai.server.request.duration": {"type": "Histogram", "count": "3", "http.route": CHAT},
}


@pytest.fixture
def viewer(monkeypatch):
    # Everything goes in the one export at shutdown, so the screen never shows a part of it.
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "900000")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "900000")
    monkeypatch.setattr(otlp, "FLUSH_SECONDS", 60)
    with otel_tui() as running:
        yield running


async def test_a_clients_trace_arrives_with_the_routing_decision(tokenizer, viewer):
    async with cluster(tokenizer, 2, {"otlp_endpoint": viewer.url}) as running:
        # Unsampled, so that the viewer has one trace to open.
        await running.post(chat(text(600)), headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
        await running.settle()
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        result = await running.post(chat(text(600), "Yes", "Go on"), headers=headers)
    await viewer.press(until="span count: 2")
    screen = await viewer.press("Enter", until="kind: Server")
    assert f"warmroute ({TRACE})" in screen
    server = fields(screen)
    assert (server["name"], server["parent span id"]) == (f"POST {CHAT}", PARENT)
    assert server["warmroute.request_id"] == result.headers["x-request-id"]

    attempt = fields(await viewer.press("Down", until="kind: Client"))
    assert (attempt["name"], attempt["parent span id"]) == ("chat sim", server["span id"])
    assert attempt["warmroute.worker"] == f"worker-{result.worker}"
    assert attempt["warmroute.runner_up.worker"] == f"worker-{1 - result.worker}"
    assert float(attempt["warmroute.cost"]) < float(attempt["warmroute.runner_up.cost"])
    assert int(attempt["warmroute.predicted_cached_tokens"]) == result.predicted > 0
    assert int(attempt["gen_ai.usage.cache_read.input_tokens"]) == result.cached


async def test_each_kind_of_metric_arrives(tokenizer, viewer):
    async with cluster(tokenizer, 1, {"otlp_endpoint": viewer.url}) as running:
        for _ in range(3):
            await running.post(chat("Hi"))
    screen = await viewer.press("Tab", until=r"(?m)^.warmroute +warmroute_requests ")
    names = re.findall(r"(?m)^.warmroute +(\S+) ", screen)
    # The details follow the selection only once it has moved.
    await viewer.press("Down", until=f"name: {names[1]} ")
    shown = {}
    for key, name in zip(["Up", *["Down"] * len(names)], names, strict=False):
        shown[name] = fields(await viewer.press(key, until=f"name: {name} "))
    for name, expected in METRICS.items():
        assert shown[name].items() >= (expected | {"service.name": "warmroute"}).items()
